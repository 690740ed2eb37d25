"""Draws docs/benchmarks.svg from the table of programs in docs/benchmarks.md. It needs Matplotlib."""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.md"
ROW_PATTERN = re.compile(r"^\| `(\w+)` \|.*\| ([\d.]+)x \|$", re.MULTILINE)
"""A row's name, and its speed-up in the last column."""

FASTER_COLOR, SLOWER_COLOR = "#2a6fb0", "#c4452d"
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)


def main() -> None:
    section = next(each for each in PAGE.read_text().split("\n## ") if each.startswith("Programs"))
    speedups = {name: float(figure) for name, figure in ROW_PATTERN.findall(section)}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 0.6 + 0.22 * len(speedups)), layout="constrained")
    colours = [FASTER_COLOR if each >= 1 else SLOWER_COLOR for each in speedups.values()]
    bars = axes.barh(list(speedups), [each - 1 for each in speedups.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{each:.2f}" for each in speedups.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(TICKS[0], 1.6 * TICKS[-1]), ylim=(len(speedups), -1))
    axes.set_xticks(TICKS, [f"{each}x" for each in TICKS])
    axes.set_xlabel("Gaia's speed over the best peer's, on an H100")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
