"""The speed table as a picture."""

import pathlib

from matplotlib.figure import Figure

from .speed import ROWS
from .timing import Ratio


def draw(results: dict[str, dict[tuple[str, str], Ratio]], title: str, path: pathlib.Path) -> None:
    rows = [row[:2] for row in ROWS if any(row[:2] in ratios for ratios in results.values())]
    figure = Figure(figsize=(4 + 2.2 * len(results), 1.5 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, sharex=True, squeeze=False)[0]
    for axes, (workload, ratios) in zip(panels, results.items(), strict=True):
        for row, ratio in ratios.items():
            spread = [[ratio.median - ratio.low], [ratio.high - ratio.median]]
            colour = "tab:blue" if ratio.median >= 1 else "tab:red"
            axes.errorbar(ratio.median, rows.index(row), xerr=spread, fmt="o", color=colour, ms=4)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=workload)
        axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_yticks(range(len(rows)), [f"{ours}  vs  {peer}" for ours, peer in rows])
    panels[0].invert_yaxis()
    figure.supxlabel(
        "the peer's step time over ours (median and quartiles; right of 1, we are faster)"
    )
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
