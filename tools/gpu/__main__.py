"""Runs the parts in order, and turns their findings into an exit status."""

import argparse
import sys
import time
import traceback

PASSED, WRONG, CANNOT_RUN, SLOW = range(4)
PARTS = "bytes", "registration", "copies", "model"


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/check-gpu", epilog="A last argument names a wheel to install first.")
    parser.add_argument("--cpu", action="store_true", help="run at a small size, with no GPU")
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may repeat")
    options = parser.parse_args()
    try:
        from . import copies, exactness, model, registration
        from .rig import Rig, WrongError

        rig = Rig(options.cpu)
    except (ImportError, RuntimeError) as error:
        print(f"check-gpu: {error}", file=sys.stderr)
        return CANNOT_RUN

    status = PASSED
    with rig:
        for name, part in zip(PARTS, [exactness, registration, copies, model], strict=True):
            if name in (options.only or PARTS):
                print(f"\n== {name}")
                began = time.monotonic()
                try:
                    part.run(rig)
                except WrongError as error:
                    print(f"WRONG: {error}")
                    status = WRONG
                except Exception:
                    traceback.print_exc()
                    status = status or CANNOT_RUN
                print(f"({time.monotonic() - began:.0f} s)")
    print("", *(f"SLOW: {each}" for each in rig.missed_targets), sep="\n")
    status = status or (SLOW if rig.missed_targets else PASSED)
    print(["passed", "wrong results", "a part could not run", "right, but slower than a target"][status])
    return status


sys.exit(main())
