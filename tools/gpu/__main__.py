"""Runs the parts in order, and turns their findings into an exit status."""

import argparse
import faulthandler
import sys
import time

PASSED, WRONG, CANNOT_RUN, SLOW = range(4)
PARTS = "bytes", "registration", "copies", "model"
PART_SECONDS_MOST = 150


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/check-gpu", epilog="A last argument names a wheel to install first.")
    parser.add_argument("--cpu", action="store_true", help="run at a small size, with no GPU")
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may repeat")
    options = parser.parse_args()
    try:
        from . import copies, exactness, model, registration
        from .rig import Rig

        rig = Rig(options.cpu)
    except (ImportError, RuntimeError) as error:
        print(f"check-gpu: {error}", file=sys.stderr)
        return CANNOT_RUN

    with rig:
        for name, part in zip(PARTS, [exactness, registration, copies, model], strict=True):
            if name in (options.only or PARTS):
                print(f"\n== {name}")
                began = time.monotonic()
                faulthandler.dump_traceback_later(PART_SECONDS_MOST)  # So that a hang shows its place.
                with rig.attempt():
                    part.run(rig)
                print(f"({time.monotonic() - began:.0f} s)")
    print("", *(f"SLOW: {each}" for each in rig.missed_targets), sep="\n")
    status = WRONG if rig.is_wrong else CANNOT_RUN if rig.is_incomplete else SLOW if rig.missed_targets else PASSED
    print(["passed", "wrong results", "a part could not run", "right, but slower than a target"][status])
    return status


sys.exit(main())
