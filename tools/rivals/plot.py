"""Draws the latency and throughput rows. Usage: python -m rivals.plot FIGURES.json PLOT.svg"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .plan import OURS, ROWS, Figures
from .report import JUDGED_UNITS, TITLES, number, quartiles

COLUMNS = 3


def draw(figures: Figures, path: str) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    rows = [row for row in ROWS if row.unit in JUDGED_UNITS]
    rows.sort(key=lambda row: row.name.startswith(("crowd", "trace")))
    figure = Figure(figsize=(11, 10), layout="constrained")
    for axes, row in zip(figure.subplots(len(rows) // COLUMNS, COLUMNS).flat, rows, strict=True):
        names = [name for name in TITLES if name in figures[row.name]]
        lows, medians, highs = zip(*(quartiles(figures[row.name][name]) for name in names))
        titles = [TITLES[name] for name in names]
        axes.barh(titles, medians, color=["#0b6bcb" if name == OURS.name else "#b5bcc4" for name in names])
        axes.hlines(titles, lows, highs, color="#222", linewidth=1)
        for title, median, high in zip(titles, medians, highs):
            axes.text(high, title, f" {number(median)}", va="center")
        better = "more" if row.is_more_better else "less"
        axes.set_title(f"{row.title} ({row.unit}, {better} is better)", fontsize=8, weight="bold", loc="right")
        axes.set(xticks=[], xlim=(0, max(highs) * 1.2))
        axes.tick_params(length=0)
        axes.invert_yaxis()
        axes.set_frame_on(False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
