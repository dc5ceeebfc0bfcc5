"""Which weights the contents of one of vLLM's own caches came from, since vLLM last emptied it."""

from collections.abc import Hashable

SOURCES_MAX = 4096  # Beyond these, a new source counts as mixed until the cache is emptied.


class Ledger:
    """vLLM keeps entries apart by their source, an adapter's name and path, but not by the version of the weights."""

    def __init__(self) -> None:
        self._versions: dict[Hashable, Hashable | None] = {}

    def note(self, source: Hashable, version: Hashable | None) -> None:
        """None stands for entries of no single version."""
        if source in self._versions or len(self._versions) < SOURCES_MAX:
            if self._versions.setdefault(source, version) != version:
                self._versions[source] = None

    def has_only(self, source: Hashable, version: Hashable) -> bool:
        return self._versions.get(source, version if len(self._versions) < SOURCES_MAX else None) == version

    def clear(self) -> None:
        self._versions.clear()
