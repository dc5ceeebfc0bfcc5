"""Lets the ranks of an engine learn each other's digests, since each rank's KV depends on the weights of all.

A collective could deadlock: pipeline stages take a request one after another, and data-parallel ranks get different
ones. So each rank leaves its digest in the store of the process group, and reads the others' when they are there.
"""

import hashlib

import torch.distributed


class Ranks:
    def __init__(self) -> None:
        self._store = torch.distributed.group.WORLD.get_group_store()
        self._keys = [f"kvside/weights/{rank}" for rank in range(torch.distributed.get_world_size())]
        self._own_key = self._keys[torch.distributed.get_rank()]

    def tell(self, turn: str, digest: str) -> None:
        self._store.set(self._own_key, f"{turn} {digest}")

    def digest_of_all(self, turn: str) -> str | None:
        """None until each rank has told its digest for this turn."""
        if not self._store.check(self._keys):
            return None
        turns, digests = zip(*(each.split(b" ") for each in self._store.multi_get(self._keys)), strict=True)
        return hashlib.sha256(b" ".join(digests)).hexdigest() if set(turns) == {turn.encode()} else None
