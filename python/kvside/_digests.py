"""Digests of weights by their contents: of live tensors, and of a checkpoint's files."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import InvalidError

if TYPE_CHECKING:
    import torch

# A tensor's bytes are cut into rows of 16-bit words, and each row is multiplied by a fixed random matrix. Every sum
# stays below 2**(15 + 23 + 14), so it is exact in float64 in whatever order a device adds. Two rows that differ agree
# in all columns with a probability of 2**-184, unless they were made to. Only the products leave the device, for
# SHA-256.
ROW_WORDS, COLUMNS, FACTOR_BITS = 1 << 14, 8, 23
ROW_BYTES = 2 * ROW_WORDS
# Rows in one product: 1 MiB of scratch space stays in a CPU's cache, and 64 MiB keeps a GPU busy between launches.
CPU_ROWS, GPU_ROWS = 8, 512

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
# What a trainer leaves beside the weights, in files of the same suffixes.
TRAINER_FILES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
HASH_THREADS = 8


def digest_tensors(tensors: Iterable[tuple[str, "torch.Tensor"]]) -> str:
    """Covers the names, types, shapes, transpositions and every bit of the values, in any order and on any device.

    It reads each tensor where it lies. It tells apart weights that differ by accident or by training, but is no defence
    against weights that were crafted to collide.
    """
    total = hashlib.sha256()
    known: dict[object, bytes] = {}  # Tied weights are read once.
    for name, tensor in sorted(tensors, key=lambda each: each[0]):
        if tensor.is_meta:
            raise InvalidError(f"the tensor {name} has no values to name it by: it is on the meta device")
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in known:
            known[place] = _digest_values(tensor)
        total.update(f"{name!r} {tensor.dtype} {list(tensor.shape)}".encode() + known[place])
    return total.hexdigest()


def _digest_values(tensor: "torch.Tensor") -> bytes:
    import torch

    if not tensor.numel():
        return bytes(32)
    with torch.no_grad():
        tensor = tensor.detach()
        if tensor.device.type not in ("cpu", "cuda"):  # Other devices may lack float64.
            tensor = tensor.cpu()
        # In the order of its memory, since a GPU may have no room for a copy of a transposed tensor.
        order = [] if tensor.is_contiguous() else sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        order = order if order != sorted(order) else []
        tensor = tensor.permute(order) if order else tensor
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        # A tensor of less than a row, such as a norm's, uses only as much of the matrix as it needs.
        row_bytes = min(ROW_BYTES, len(flat) + len(flat) % 2)
        rows, step = -(-len(flat) // row_bytes), GPU_ROWS if tensor.is_cuda else CPU_ROWS
        factors = _factors(tensor.device)[: row_bytes // 2]
        scratch, products = factors.new_empty(min(rows, step), row_bytes // 2), factors.new_empty(rows, COLUMNS)
        for piece, product in zip(flat.split(step * row_bytes), products.split(step), strict=True):
            if (padding := -len(piece) % row_bytes) or piece.storage_offset() % 2:
                piece = torch.cat([piece, piece.new_zeros(padding)])
            words = piece.view(torch.int16).view(len(product), -1)
            torch.mm(scratch[: len(product)].copy_(words), factors, out=product)
        return hashlib.sha256(bytes(order) + products.long().cpu().numpy().tobytes()).digest()


@cache
def _factors(device: "torch.device") -> "torch.Tensor":
    import torch

    noise = bytearray(hashlib.shake_256(b"kvside tensor digest").digest(4 * ROW_WORDS * COLUMNS))
    factors = torch.frombuffer(noise, dtype=torch.int32) & ((1 << FACTOR_BITS) - 1)
    return factors.view(COLUMNS, ROW_WORDS).to(device, torch.float64).T


def weight_files(
    source: str, revision: str | None = None, cache_dir: str | None = None, suffixes: Sequence[str] = WEIGHT_SUFFIXES
) -> list[Path]:
    """The weights behind a path, or behind a name on the hub that is already downloaded. Empty if there are none.

    As a loader does, it takes the files of the first of the suffixes that has any, and of those the ones that an index
    lists. Mistral's consolidated files are in no index, and always count.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        try:
            from huggingface_hub import snapshot_download

            path = Path(
                snapshot_download(
                    source, revision=revision, cache_dir=cache_dir, local_files_only=True, ignore_patterns="*"
                )
            )
        except (ImportError, OSError, ValueError):
            return []
    for suffix in suffixes:
        if files := sorted(each for each in path.glob(f"*{suffix}") if not each.name.startswith(TRAINER_FILES)):
            indices = sorted(path.glob(f"*{suffix}.index.json"))
            listed = {path / name for each in indices for name in json.loads(each.read_text())["weight_map"].values()}
            consolidated = {each for each in files if each.name.startswith("consolidated")}
            return sorted(listed | consolidated) if listed else files
    return []


def loaded_files(source: str, revision: str | None, cache_dir: str | None) -> list[Path]:
    """As `weight_files`, but empty if the files may have changed since this process read them."""
    import psutil  # vLLM and SGLang depend on it.

    files = weight_files(source, revision, cache_dir)
    if not files or not Path(source).exists():
        return files  # A revision on the hub never changes.
    links = [each for each in (*files, *files[0].absolute().parents) if each.is_symlink()]
    stats = [*(each.stat() for each in (*files, files[0].parent)), *(each.lstat() for each in links)]
    return files if max(each.st_ctime for each in stats) < psutil.Process().create_time() else []


def digest_files(files: Sequence[Path]) -> str:
    """Covers the contents of the files and their order, and neither their names nor their folder."""
    with ThreadPoolExecutor(HASH_THREADS) as pool:
        return hashlib.sha256(" ".join(pool.map(_noted_digest, files)).encode()).hexdigest()


def _noted_digest(file: Path) -> str:
    """One rank reads the file, and leaves a note for the others and for the next start."""
    file = file.resolve()
    with suppress(OSError, RuntimeError):
        notes = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvside", "digests")
        notes.mkdir(parents=True, exist_ok=True)
        with (notes / hashlib.sha256(os.fsencode(file)).hexdigest()).open("a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            stat = file.stat()
            # Unlike mtime, ctime cannot be set back.
            version = f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            note.seek(0)
            noted, _, digest = note.read().rpartition(" ")
            # A note as old as the file may have missed a second write within one tick of the file system's clock.
            if noted != version or len(digest) != 64 or os.fstat(note.fileno()).st_mtime_ns <= stat.st_ctime_ns:
                note.truncate(0)
                digest = _read_digest(file)
                note.write(f"{version} {digest}")
            return digest
    return _read_digest(file)


def _read_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
