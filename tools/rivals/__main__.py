"""Runs the same work through kvside and its rivals, in turns, and prints the figures and whether each target is met.

It installs the rivals on first use (about 8 GB, nearly all of it LMCache's), and needs about 14 GB of free memory.
The exit status is 0 if every target that was measured is met, 1 if one is missed, and 2 after an error.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from pathlib import Path

from . import report
from .install import ROOT, execute, install
from .plan import JOBS, OURS, RIVALS, ROWS, TRACE_BLOCK_BYTES, VOLUME_BYTES, Figures, Job, Stage, System
from .sandbox import Sandbox

BUILD = ROOT / os.environ.get("KVSIDE_BUILD_DIR", "build")
TRACE_KEYS_MAX = VOLUME_BYTES // TRACE_BLOCK_BYTES  # A request must fit the worker's buffers.


def parse() -> argparse.Namespace:
    rows, rivals = [row.name for row in ROWS], [rival.name for rival in RIVALS]
    parser = argparse.ArgumentParser(
        "tools/compare",
        description=__doc__,
        epilog=f"Rows: {', '.join(rows)}. Rivals: {', '.join(rivals)}.",
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvside-compare")
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name or a pattern (default: all)")
    parser.add_argument("--rivals", default="*", help="names or patterns, with commas between, or '' (default: all)")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="after one that warms up (default: 7)")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="as for kvctl replay (default: kvctl trace)")
    parser.add_argument("--requests", type=int, default=2000, metavar="N", help="of the trace (default: 2000)")
    parser.add_argument("--scratch", type=Path, default=cache, metavar="DIR", help="for the rivals (%(default)s)")
    parser.add_argument("--write", action="store_true", help="put the table and the plot of a full run in docs/")
    options = parser.parse_args()

    def choose(patterns: list[str], names: list[str]) -> list[str]:
        for pattern in patterns:
            if not any(fnmatch(name, pattern) for name in names):
                parser.error(f"{pattern!r} is none of {', '.join(names)}")
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    options.rows = choose(options.rows or ["*"], rows)
    options.rivals = choose(options.rivals.replace(",", " ").split(), rivals)
    if not 1 <= options.rounds < options.requests:
        parser.error("--rounds must be at least 1, and less than --requests")
    if options.write and (options.rows, options.rivals) != (rows, rivals):
        parser.error("--write needs every row and every rival")
    return options


def read_trace(path: Path | None, count: int, parts: int) -> list[list[list[int]]]:
    """The first requests, cut into parts. Ids are renumbered, since LMCache takes them as tokens."""
    text = path.read_bytes() if path else subprocess.check_output([BUILD / "kvctl", "trace", f"--requests={count}"])
    numbers: dict[int, int] = {}
    requests = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            ids = json.loads(line)["hash_ids"] if line.strip() else []
            requests += [[numbers.setdefault(int(each), len(numbers)) for each in ids]] * bool(ids)
        except (ValueError, LookupError, TypeError):
            raise RuntimeError(f'{path}, line {number}: expected {{"hash_ids": [1, 2, 3]}}') from None
    del requests[count:]
    if len(requests) < parts or max(map(len, requests)) > TRACE_KEYS_MAX:
        raise RuntimeError(f"the trace needs {parts} requests or more, of up to {TRACE_KEYS_MAX} blocks")
    return [requests[len(requests) * i // parts : len(requests) * (i + 1) // parts] for i in range(parts)]


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.scratch = options, options.scratch.resolve()
        self.jobs = [job for job in JOBS if any(row.name in options.rows for row in job.rows)]
        chosen = [OURS, *(rival for rival in RIVALS if rival.name in options.rivals)]
        self.systems = [system for system in chosen if any(job.verb in system.verbs for job in self.jobs)]
        self.pythons = {OURS.adapter: install(OURS.adapter, self.scratch)}
        self.trace = read_trace(options.trace, options.requests, options.rounds + 1)
        self.pythons |= {
            system.adapter: install(system.adapter, self.scratch)
            for system in self.systems
            if system.adapter != OURS.adapter
        }
        self.figures: Figures = defaultdict(lambda: defaultdict(list))
        (self.scratch / "logs").mkdir(parents=True, exist_ok=True)

    def open(self, stack: ExitStack, system: System, stage: Stage) -> Sandbox:
        log = self.scratch / "logs" / f"{system.name}-{stage.name}.log"
        sandbox = stack.enter_context(closing(Sandbox(system, self.pythons[system.adapter], BUILD, log)))
        has_crowd = any((job.stage, job.verb) == (stage, "crowd") and job.verb in system.verbs for job in self.jobs)
        sandbox.call("open", system.name, stage, has_crowd)
        return sandbox

    def run_stage(self, stage: Stage) -> None:
        jobs = [job for job in self.jobs if job.stage == stage]
        systems = [system for system in self.systems if any(job.verb in system.verbs for job in jobs)]
        with ExitStack() as stack:
            report.progress(f"starting the servers for {stage.name}")
            sandboxes = [self.open(stack, system, stage) for system in systems]
            for job in jobs:
                self.run_job(job, [sandbox for sandbox in sandboxes if job.verb in sandbox.system.verbs])

    def run_job(self, job: Job, sandboxes: list[Sandbox]) -> None:
        report.progress(", ".join(row.name for row in job.rows))
        last = min(self.options.rounds, job.rounds_max or self.options.rounds)
        for number in range(1 if job.rounds_max else 0, last + 1):
            shift = number % len(sandboxes)  # No system always goes first.
            for sandbox in sandboxes[shift:] + sandboxes[:shift]:
                extra = [self.trace[number]] if job.verb == "trace" else []
                for row, figure in zip(job.rows, sandbox.call(job.verb, job.argument, *extra), strict=True):
                    if row.name in self.options.rows and number >= (last if row.is_total else 1):
                        self.figures[row.name][sandbox.system.name].append(figure)

    def run(self) -> None:
        for stage in dict.fromkeys(job.stage for job in self.jobs):
            self.run_stage(stage)


def main() -> int:
    options = parse()
    run = Run(options)
    plotter = install("plot", run.scratch) if options.write else None
    run.run()
    report.progress("done")
    verdicts = report.judge(run.figures)
    trace = f"{sum(map(len, run.trace)):,} requests of `{options.trace.name if options.trace else 'kvctl trace'}`"
    text = report.render(run.figures, run.systems, verdicts, options.rounds, trace)
    print(text)
    (run.scratch / "figures.json").write_text(json.dumps(run.figures))
    if plotter:
        report.write_page(ROOT / "docs/rivals.md", text)
        execute(plotter, "-m", "rivals.plot", run.scratch / "figures.json", ROOT / "docs/rivals.svg")
    return 0 if all(verdict.is_met for verdict in verdicts) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        print(f"compare: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
