"""Running a command, and waiting for a condition."""

import mmap
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/kvside"
# kvsided --free leaves the lock file, which takes one page.
LOCK_FILE_BYTES = mmap.PAGESIZE


class Failed(AssertionError):
    pass


def run(*words, stdin="", timeout_s=600):
    """Returns the standard output."""
    words = [str(word) for word in words]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=timeout_s)
    if done.returncode != 0:
        raise Failed(f"{words} ended with {done.returncode}: {done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def eventually(condition, timeout_s=180):
    """Returns the condition's first true value. A command that fails in it counts as false."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if last := condition():
                return last
        except Failed as failure:
            last = failure
        assert time.monotonic() < deadline, f"gave up after {timeout_s} s; the last answer was: {last}"
        time.sleep(0.2)
