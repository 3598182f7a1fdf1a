"""The speed table as pictures."""

import pathlib

from matplotlib.figure import Figure

from .speed import ROWS
from .timing import Ratio

Results = dict[str, dict[tuple[str, str], Ratio]]  # By workload, and then by ours and the peer.

HEADLINE_PEERS = {
    "torch fused": "torch.optim, fused=True",
    "torch default": "torch.optim, default",
    "Optax jitted": "Optax under jax.jit",
    "HeavyBall": "HeavyBall",
    "TorchOpt in place": "TorchOpt",
}
TITLES = {
    "resnet50": "ResNet-50",
    "gpt2": "GPT-2 small",
    "small1000": "1,000 small tensors",
    "mlp6": "6 tensors",
}


def draw(results: Results, title: str, path: pathlib.Path) -> None:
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


def draw_headline(results: Results, title: str, path: pathlib.Path) -> None:
    """Our default AdamW against the best-known peers, for the README."""
    figure = Figure(figsize=(2 + 2 * len(results), 2.9), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (workload, ratios) in zip(panels, results.items(), strict=True):
        for place, peer in enumerate(HEADLINE_PEERS):
            ratio = ratios.get(("AdamW", peer))
            if ratio is None:
                axes.text(1, place, " not timed", color="grey", verticalalignment="center")
                continue
            colour = "tab:blue" if ratio.median >= 1 else "tab:red"
            axes.bar_label(axes.barh(place, ratio.median, color=colour), fmt="%.1fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=TITLES[workload], xticks=[1], xticklabels=["equal"])
        axes.margins(x=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(HEADLINE_PEERS)), HEADLINE_PEERS.values())
    panels[0].invert_yaxis()
    figure.suptitle("How many times as fast as each peer is functorch_optim? Longer is better.")
    figure.supxlabel(title, fontsize="medium")
    figure.savefig(path, dpi=110)
