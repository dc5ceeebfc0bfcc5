"""The KV connector for vLLM. docs/engines.md has the flag that loads it."""

from .connector import KvsideConnector
from .tier import KvsideTier

__all__ = ["KvsideConnector", "KvsideTier"]
