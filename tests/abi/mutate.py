"""compare.py, on edited copies of the sources: it must name each break, and let each addition pass."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORD = "tests/abi/record.txt"

# A file, a pattern in it, its replacement, and what compare.py must then say.
ADDITIONS = [
    ("include/kvside.h", r"(?=\} kvs_options;)", "uint64_t later;", "field kvs_options.later is new"),
    ("include/kvside.h", r"(?=\} kvs_status;)", ", KVS_LATER", "constant kvs_status::KVS_LATER is new"),
    ("include/kvside_events.h", r"\Z", "#define KVS_LATER_MAX 1\n", "macro KVS_LATER_MAX is new"),
    ("src/shm/format.h", r"std::array<char, 40> spare;", "uint64_t later; char spare[32];", "Record.later is new"),
    ("src/sidecar/handoff/notes.cpp", r"(?<=note\.cause)", ", note.later", "note TicketNote.later is new"),
]
BREAKS = [
    ("include/kvside.h", r"(?<=uint32_t struct_size;)", "uint64_t early;", "field kvs_options."),
    ("include/kvside.h", r"(?=\} kvs_bytes;)", "int later;", "struct kvs_bytes was 16 bytes"),
    ("include/kvside.h", r"(?<=kvs_ping\()", "int early, ", "function kvs_ping was"),
    ("include/kvside_cluster.h", r"\Z", "int kvs_unbuilt(void);\n", "kvs_unbuilt is declared, but no library"),
    ("include/kvside_device.h", r"(?<=KVS_DEVICE_CUDA )1U", "2U", "macro KVS_DEVICE_CUDA was 1U, and is 2U"),
    ("src/shm/format.h", r"(uint64_t queue;)\s*(uint64_t ticket;)", r"\2\1", "field kvside::EventRecord.queue was"),
    ("src/shm/format.h", r"'R'", "'S'", "constant kvside::kRecordsMagic was"),
    ("src/shm/index.h", r"(?<=kLinksOffset = )64", "128", "kLinksOffset was 64, and is 128"),
    ("src/sidecar/store/tenants.h", r"kLow, kHigh", "kHigh, kLow", "constant kvside::Priority::kLow was 1"),
    ("src/sidecar/handoff/notes.cpp", r"note\.model, ", "", "note QueueNote.model was item 1, and is gone"),
    (RECORD, r"\Z", "symbol kvs_former = libkvside.so.0\n", "symbol kvs_former was libkvside.so.0, and is gone"),
]


def compare_after(edits, root, *flags):
    for name, pattern, replacement, _ in edits:
        text, count = re.subn(pattern, replacement, (root / name).read_text(), count=1)
        assert count == 1, f"{name} no longer has {pattern}"
        (root / name).write_text(text)
    words = [sys.executable, ROOT / "tests/abi/compare.py", "--build", sys.argv[1], "--root", root, *flags]
    done = subprocess.run(words, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for *_, complaint in edits:
        assert complaint in done.stdout, f"{complaint!r} is not in:\n{done.stdout}"
    return done.returncode


def main():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for folder in ("include", "src", "tests/abi"):
            shutil.copytree(ROOT / folder, root / folder)
        assert compare_after(ADDITIONS, root) == 0, "an addition counts as a break"
        assert compare_after(BREAKS, root, "--update") == 1, "the breaks pass"
        assert "later" not in (root / RECORD).read_text(), "--update wrote the record despite the breaks"
    print(f"abi: {len(ADDITIONS)} additions pass, and {len(BREAKS)} breaks fail")


if __name__ == "__main__":
    main()
