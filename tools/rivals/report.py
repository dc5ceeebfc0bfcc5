"""Turns the figures into tables, and judges them against the targets."""

import math
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .plan import ENCRYPTED, OURS, RIVALS, ROWS, Figures, Row, System

JUDGED_UNITS = ("µs", "GB/s", "requests/s")
# How many times faster than the best rival kvside must be. In other rows of those units it must lead or tie.
FACTORS = {"lookup-128": 5, "lookup-2048": 5, "lock-128": 2, "lock-2048": 5, "put-64KiB": 2, "read-64KiB": 2}
# These rivals have a factor of their own, in the rows that match. Mooncake's one-key lock is a bare round trip.
EXCEPTIONS = {
    "lock-1": {"mooncake": 1 / 1.3},
    "pull-2MiB": {"nixl-tuned": 1.2},
}
NO_TIES = ("pull-64KiB", "pull-32MiB")
TITLES = {system.name: system.title for system in (OURS, *RIVALS)}
BEGIN, END = "<!-- tools/compare --write replaces the text from here -->\n", "<!-- to here -->"
_started = time.monotonic()


def progress(text: str) -> None:
    print(f"{time.monotonic() - _started:4.0f} s  {text}", file=sys.stderr)


def quartiles(figures: list[float]) -> list[float]:
    return statistics.quantiles(figures, method="inclusive") if len(figures) > 1 else figures * 3


@dataclass
class Verdict:
    row: Row
    rival: str
    factor: float | None  # None asks for a lead or a tie.
    speedup: float
    spread: tuple[
        float, float
    ]  # The speed-up from kvside's worse quartile and the rival's better one, and the reverse.

    @property
    def is_tie(self) -> bool:
        return not self.factor and self.spread[0] <= 1 <= self.spread[1]

    @property
    def is_met(self) -> bool:
        if self.row.name in NO_TIES:
            return self.spread[0] > 1
        return self.speedup >= (self.factor or 1) or self.is_tie

    def cells(self) -> list[str]:
        target = f"{self.factor:.2g}×" if self.factor else "lead" if self.row.name in NO_TIES else "lead or tie"
        outcome = "**missed**" if not self.is_met else "met, a tie" if self.is_tie else "met"
        spread = " to ".join(map(number, self.spread))
        return [self.row.title, TITLES[self.rival], target, f"{number(self.speedup)}×", spread, outcome]


def verdicts_on(row: Row, figures: dict[str, list[float]]) -> Iterator[Verdict]:
    def against(rival: str, factor: float | None) -> Verdict:
        over, under = (OURS.name, rival) if row.is_more_better else (rival, OURS.name)
        low, median, high = (a / b for a, b in zip(quartiles(figures[over]), reversed(quartiles(figures[under]))))
        return Verdict(row, rival, factor, median, (low, high))

    apart = next((factors for pattern, factors in EXCEPTIONS.items() if re.fullmatch(pattern, row.name)), {})
    unjudged = {OURS.name, ENCRYPTED.name, *apart}
    if rest := [against(name, FACTORS.get(row.name)) for name in figures if name not in unjudged]:
        yield min(rest, key=lambda verdict: (verdict.is_met, verdict.speedup))
    yield from (against(name, factor) for name, factor in apart.items() if name in figures)


def judge(figures: Figures) -> list[Verdict]:
    rows = (row for row in ROWS if row.name in figures and row.unit in JUDGED_UNITS)
    return [verdict for row in rows for verdict in verdicts_on(row, figures[row.name])]


def number(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.{min(3, max(0, 2 - math.floor(math.log10(abs(value))))) if value else 0}f}"


def cell(figures: list[float] | None) -> str:
    if not figures:
        return ""
    low, median, high = quartiles(figures)
    return number(median) + (f" ±{(high - low) / 2 / median:.0%}" if len(figures) > 1 and median else "")


def table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def render(figures: Figures, systems: list[System], verdicts: list[Verdict], rounds: int, trace: str) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else os.uname().machine}"
    lines = [["Row", "Unit", *(system.title for system in systems)]]
    for row in ROWS:
        if row.name in figures:
            lines.append([row.title, row.unit, *(cell(figures[row.name].get(system.name)) for system in systems)])
    targets = [["Row", "Against", "Target", "kvside's speed", "Spread", "Outcome"], *map(Verdict.cells, verdicts)]
    return (
        f"Median of {rounds} rounds, ± half the range between the quartiles, on {machine}.\n"
        f"The trace is the first {trace}.\n"
        "Every row sets kvside's Python package beside the rivals' Python clients.\n"
        "The column kvside has `--transport tcp`, in the clear as the rivals are.\n"
        "With a cluster key, the encrypted pull is the default.\n\n"
        f"{table(lines)}"
    ) + (f"\n{table(targets)}" if verdicts else "")


def write_page(path: Path, text: str) -> None:
    before, _, rest = path.read_text().partition(BEGIN)
    path.write_text(f"{before}{BEGIN}\n{text}\n{END}{rest.partition(END)[2]}")
