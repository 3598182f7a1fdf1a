"""Run the benchmarks, and print their tables in Markdown."""

import argparse
import importlib.metadata
import operator
import pathlib
import statistics

import torch

import functorch_optim as fo

from . import (
    by_hand,
    curve_fits,
    derivatives,
    end_to_end,
    fine_tuning,
    lbfgs,
    matrices,
    nist,
    overhead,
    plot,
    scaling,
    shootout,
    six_bytes,
    sparse,
    speed,
    startup,
    twins,
)
from .contenders import Problem, chain, compiles
from .memory import extra_memory
from .shapes import WORKLOADS
from .tables import cells, line, table

PACKAGES = ("torch", "heavyball", "torchopt", "optax", "jax", "pytorch_optimizer", "torchao")


def speed_table(options: argparse.Namespace) -> None:
    table("The step alone", "workload", "ours", "peer", "speed-up", "ours, ms", "peer, ms")
    results: plot.Results = {}
    rows = [row for row in speed.ROWS if options.ours in row.ours]
    rows = [row for row in rows if not (options.quick and row.slow_to_compile)]
    for workload in options.workloads:
        for row, ratio in speed.measure(rows, workload, options.device, options.seconds):
            results.setdefault(workload, {})[row.ours, row.peer] = ratio
            line(workload, row.ours, row.peer, *cells(ratio))
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    title = (
        f"One step with a global-norm clip: float32, {options.device}, {options.threads} threads"
    )
    plot.draw(results, title, options.plot)
    plot.draw_headline(results, title, options.plot.with_name("headline.png"))
    print(f"\nThe plots are in {options.plot.parent}.")


def twins_table(options: argparse.Namespace) -> None:
    columns = "workload", "a user's", "speed over its twin's", "ms", "twin, ms"
    table("A user's rule and schedule", *columns)
    for workload in [name for name in options.workloads if name != "gpt2"]:
        for name, ratio in twins.compared(workload, options.device, options.seconds):
            line(workload, name, *cells(ratio))


def memory_table(options: argparse.Namespace) -> None:
    long = fo.chain(
        fo.zero_nans(), fo.clip(1.0), fo.ema(0.9), fo.trace(0.9), fo.scale(0.5), chain("adamw")
    )
    table("Peak extra memory, over the parameters' size", "workload", "chain", "peak")
    for workload in [name for name in options.workloads if name in ("resnet50", "gpt2")]:
        problem = Problem(WORKLOADS[workload](), options.device)
        for name, tx in (
            ("clip + AdamW", chain("adamw")),
            ("nine stages", long),
            ("with SAM", chain("sam")),
        ):
            line(workload, name, f"{extra_memory(problem, tx, compiles(options.device)):.1%}")


def startup_table(options: argparse.Namespace) -> None:
    columns = "workload", "cold, s", "warm, s", "cold, over the first row", "warm"
    table("Construction and three steps", *columns)
    names, first = [startup.YARDSTICK, *options.workloads], None
    for name in names + ["small10000"] * ("small1000" in names):
        times = startup.cold_and_warm(name, options.device)
        first = first or times
        line(name, *[f"{x:.2f}" for x in (*times, *map(operator.truediv, times, first))])


def overhead_table(options: argparse.Namespace) -> None:
    table("The host's time, against fused AdamW", "", "speed-up", "ours, ms", "torch, ms")
    line("ResNet-50 without the kernels", *cells(overhead.host_time(options.seconds)))
    for name, ratio in overhead.one_for_each_parameter(options.device, options.seconds):
        line(f"one optimizer a parameter, {name}", *cells(ratio))


def scaling_table(options: argparse.Namespace) -> None:
    table("Ten times the leaves", "", "cost", "1,000 leaves, ms", "10,000 leaves, ms")
    for name, ratio in scaling.tenfold(options.device, options.seconds):
        line(name, *cells(ratio))
    table("Ten times the groups", "", "cost", "50, ms", "500, ms")
    for name, ratio in scaling.tenfold_groups(options.seconds):
        line(name, *cells(ratio))


def model_table(options: argparse.Namespace) -> None:
    columns = "model", "speed-up", "ours, ms", "torch, ms"
    table("A whole training step, against fused AdamW", *columns)
    for name, ratio in end_to_end.against_fused_adamw(options.device, options.seconds):
        line(name, *cells(ratio))


def six_bytes_table(options: argparse.Namespace) -> None:
    table("Compressed state", "ours", "peer", "speed-up", "ours, ms", "peer, ms")
    for ours, peer, ratio in six_bytes.speed(options.device, options.seconds):
        line(ours, peer, *cells(ratio))
    table("The peak above weights and gradients, on ResNet-50", "", "bytes a value")
    line("AdamW, int8, eager", f"{six_bytes.eager_peak(options.device):.2f}")
    table(f"Bytes a value: {six_bytes.MODEL}", "chain", "state", "peak")
    for name in six_bytes.CHAINS:
        line(name, *[f"{x:.2f}" for x in six_bytes.bytes_a_value(name, options.device)])


def fine_tuning_table(options: argparse.Namespace) -> None:
    data, seeds = fine_tuning.sequences(), fine_tuning.SEEDS
    table("Held-out loss of distilgpt2", "", *[f"seed {seed}" for seed in seeds], "mean")
    before = fine_tuning.held_out_loss("float32 AdamW", 0, data, options.device, steps=0)
    line("before", *[""] * len(seeds), f"{before:.4f}")
    for name in fine_tuning.RUNS:
        losses = [fine_tuning.held_out_loss(name, seed, data, options.device) for seed in seeds]
        line(name, *[f"{loss:.4f}" for loss in (*losses, statistics.mean(losses))])


def matrices_table(options: argparse.Namespace) -> None:
    table("Matrix optimizers", "shapes", "ours", "peer", "speed-up", "ours, ms", "peer, ms")
    for name, size in matrices.SIZES.items():
        for rows in matrices.COMPARISONS:
            shapes = matrices.hidden_matrices(*size)
            for ours, peer, ratio in rows(shapes, options.device, options.seconds):
                line(name, ours, peer, *cells(ratio))


def shootout_table(options: argparse.Namespace) -> None:
    rates = [f"loss at {rate:g}" for rate in shootout.RATES]
    table("The shoot-out", "", *rates, "the best rate's seeds", "seconds", "state, bytes a value")
    curves = {}
    for name, runs in shootout.sweep(options.device).items():
        best, curves[name] = _, curve = shootout.summary(runs)
        seeds = ", ".join(f"{run.losses[-1]:.3f}" for run in runs[best])
        losses = [f"{shootout.final_loss(own):.3f}" for own in runs.values()]
        line(name, *losses, seeds, f"{curve.seconds[-1]:.1f}", f"{curve.bytes_a_value:.1f}")
    shootout.draw(curves, path := options.plot.with_name("shootout.png"))
    print(f"\nThe plot is in {path}.")


def lbfgs_table(options: argparse.Namespace) -> None:
    table("Iterations to 1e-12 on Rosenbrock's function", "from", "ours", "Optax")
    for row in lbfgs.rosenbrock_iterations():
        line(*row)
    columns = "history", "speed-up (range)", "our calls", "torch's", "ms a call", "torch's"
    table("The time to the loss of torch's LBFGS", *columns)
    for history in lbfgs.HISTORIES:
        line(history, *lbfgs.against_torch(history, options.device))


def sparse_table(options: argparse.Namespace) -> None:
    table("Sparse gradients", "ours", "against", "its time over ours", "ours, ms", "its, ms")
    for ours, other, ratio in sparse.compared(options.device, options.seconds):
        line(ours, other, *cells(ratio))
    tenfold = sparse.tenfold_tables(options.device, options.seconds)
    line("SparseAdam, 100 small tables", "1,000 of them", *cells(tenfold))


def by_hand_table(options: argparse.Namespace) -> None:
    table("The pure update", "workload", "peer", "speed-up", "ours, ms", "peer, ms")
    workloads = [name for name in options.workloads if name != "gpt2"]
    for workload, peer, ratio in by_hand.compared(workloads, options.device, options.seconds):
        line(workload, peer, *cells(ratio))


def derivatives_table(options: argparse.Namespace) -> None:
    columns = "way", "steps", "tensors, MB", "process, MB", "seconds"
    table("A derivative through Adam on 1 MB of weights", *columns)
    for way, steps in derivatives.WAYS:
        live, _ = derivatives.megabytes_and_seconds(way, steps, is_live=True)
        megabytes, seconds = derivatives.megabytes_and_seconds(way, steps, is_live=False)
        line(way, steps, f"{live:.0f}", f"{megabytes:.0f}", f"{seconds:.2f}")


def unroll_table(options: argparse.Namespace) -> None:
    table("A gradient through 200 Adam steps", "", "speed-up", "ms", "a plain loop, ms")
    for way, ratio in derivatives.against_a_plain_loop(options.device, options.seconds):
        line(way, *cells(ratio))


def implicit_table(options: argparse.Namespace) -> None:
    columns = "problem", "solver", "relative gap", "speed-up", "ours, ms", "TorchOpt, ms"
    table("An implicit derivative", *columns)
    for name, solver, gap, ratio in derivatives.against_torchopt(options.device, options.seconds):
        line(name, solver, f"{gap:.0e}", *cells(ratio))


def nist_table(options: argparse.Namespace) -> None:
    columns = "solver", "right", "right, but not converged", "wrong, but converged"
    table("NIST's 54 fits", *columns)
    for solver in nist.SOLVERS:
        right, *mistakes = nist.score(solver)
        line(solver, right, *[f"{len(names)} {', '.join(names)}" for names in mistakes])


def curve_fits_table(options: argparse.Namespace) -> None:
    table("1,000 curve fits", "peer", "largest gap", "speed-up", "ours, ms", "peer, ms")
    for peer, gap, ratio in curve_fits.compared(options.device, options.seconds):
        line(peer, f"{gap:.0e}", *cells(ratio))


PARTS = {
    "speed": speed_table,
    "twins": twins_table,
    "memory": memory_table,
    "startup": startup_table,
    "overhead": overhead_table,
    "scaling": scaling_table,
    "model": model_table,
    "six-bytes": six_bytes_table,
    "fine-tuning": fine_tuning_table,
    "matrices": matrices_table,
    "shootout": shootout_table,
    "lbfgs": lbfgs_table,
    "sparse": sparse_table,
    "by-hand": by_hand_table,
    "derivatives": derivatives_table,
    "unroll": unroll_table,
    "implicit": implicit_table,
    "nist": nist_table,
    "curve-fits": curve_fits_table,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=3, help="spent on each comparison")
    parser.add_argument("--ours", default="", help="only the rows in whose name for ours this is")
    parser.add_argument("--quick", action="store_true", help="skip the peers that compile slowly")
    parser.add_argument("--plot", type=pathlib.Path, default="benchmarks/results/speed.png")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    print(f"{options.device}, {options.threads} threads, {versions}")
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
