"""A storage backend for SGLang's HiCache. docs/plugins.md has the recipe."""

from .storage import KvsideStorage

__all__ = ["KvsideStorage"]
