"""vLLM calls this in each of its processes. It lies outside kvside.vllm, so it disturbs no vLLM that does not use it."""

from contextlib import suppress

# A MultiConnector finds the class of a child's counters by the class's name.
NAMES = "kvside", "KvsideConnector"


def register() -> None:
    with suppress(ImportError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        for name in NAMES:
            with suppress(ValueError):  # It is registered already.
                KVConnectorFactory.register_connector(name, "kvside.vllm", "KvsideConnector")
