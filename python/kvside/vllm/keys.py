"""The keys of a request's pieces. Unlike vLLM's block hashes, they do not depend on the engine's block size."""

import hashlib
import struct
import threading
import time
from array import array

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.request import Request

from .blocks import Piece

LINK_TOKENS = 256
LINKS_AT_ONCE = 128  # Then a search yields the interpreter, for which a hook would else wait 5 ms.
KEY = struct.Struct(">24sHI")  # The hash of all up to the piece's end, its group, and its length.


class Keys:
    """A chain of hashes over the tokens, and over what vLLM hashes beside them: the cache salt, media and the adapter."""

    def __init__(self, request: Request, salt: bytes, lookahead: int) -> None:
        self.request, self.prompt_tokens, self._lookahead = request, request.num_prompt_tokens, lookahead
        self._links = [salt]
        self._ends: dict[int, bytes] = {}  # The hashes that end between two links. All groups use the same.
        self._growing = threading.Lock()  # A search that was given up may still run.

    def of(self, piece: Piece) -> bytes:
        group, start, end = piece
        link, rest = divmod(end, LINK_TOKENS)
        if link >= len(self._links):
            with self._growing:
                for known in range(len(self._links) - 1, link):
                    self._links.append(self._hash(known, (known + 1) * LINK_TOKENS))
                    if known % LINKS_AT_ONCE == LINKS_AT_ONCE - 1:
                        time.sleep(0)
        if rest and end not in self._ends:
            self._ends[end] = self._hash(link, end)
        return KEY.pack(self._ends[end] if rest else self._links[link], group, end - start)

    def _hash(self, link: int, end: int) -> bytes:
        start, end = link * LINK_TOKENS, end + self._lookahead
        extra, _ = generate_block_hash_extra_keys(self.request, start, end, 0)
        tokens = array("i", self.request.all_token_ids[start:end])
        return hashlib.sha256(self._links[link] + f"{end} {extra!r} ".encode() + tokens.tobytes()).digest()
