"""Our step against torch's fused one, then the CUDA tests. It needs torch, optree and pytest."""

import argparse
import functools
import itertools
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterator

import torch

import functorch_optim as fo

from . import end_to_end, matrices, six_bytes, twins
from .contenders import LR, MAX_NORM, RHO, Problem, Step, adapter, clipped
from .shapes import WORKLOADS, resnet50
from .tables import cells, line, table
from .timing import Ratio, compare, seconds

ROOT = pathlib.Path(__file__).parent.parent
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}


def run_tests(device: str, every_rule: bool) -> int:
    """Without the project's settings, which need plugins."""
    options = ["-q", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider", "--rootdir", "."]
    options += ["-o", "markers=slow"]
    options += [] if every_rule else ["-k", "not every_rule_compiled"]
    command = [sys.executable, "-m", "pytest", *options, "tests/engine/test_cuda.py"]
    env = {**os.environ, "FUNCTORCH_OPTIM_TEST_DEVICE": device}
    return subprocess.call(command, cwd=ROOT, env=env)


def copy_bandwidth(device: str) -> float:
    """The bytes that a large copy reads and writes in a second, at best."""
    source = torch.ones(1 << 27, device=device)
    target = source.clone()
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), device) for _ in range(5))


def least_bytes(problem: Problem, with_sam: bool) -> int:
    """What the step must move: two reads of the gradient, and the weights and moments both ways.

    SAM reads the first gradient twice, moves the weights both ways, and writes their copy.
    """
    return sum(w.nbytes * (4 + 5 * with_sam) + 16 * w.numel() for w in problem.params)


def torch_sam(problem: Problem, capturable: bool) -> Step:
    """SAM by hand, from torch's fastest parts. It reads no value back."""
    params = problem.params
    adamw = torch.optim.AdamW(problem.groups(), LR, fused=True, capturable=capturable)
    saved = [torch.empty_like(param.detach()) for param in params]
    grads = list(problem.grads.values())

    @torch.no_grad()
    def step() -> None:
        norm = torch.nn.utils.clip_grad_norm_(params, MAX_NORM).clamp(max=MAX_NORM)
        torch._foreach_copy_(saved, params)
        torch._foreach_add_(params, torch._foreach_mul(grads, RHO / (norm + 1e-9)))
        torch._foreach_copy_(params, saved)
        problem.clip()
        adamw.step()

    return step


def captured(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return lambda keep_alive=step: graph.replay()


def pairs(mine: Problem, theirs: Problem, name: str) -> Iterator[tuple[str, Step, Step]]:
    """Each way to run ours, with the peer's step."""
    for capture in (False, True)[: 1 + (mine.device.type == "cuda")]:
        fused = clipped(torch.optim.AdamW, fused=True, capturable=capture)
        peer = torch_sam(theirs, capture) if name == "sam" else fused(theirs)
        peer = captured(peer) if capture else peer
        for compiled in (False, True):
            ours = adapter(mine, name, compiled)
            way = ("compiled" if compiled else "eager") + ", captured" * capture
            yield way, captured(ours) if capture else ours, peer


def other_rows(device: str, budget: float) -> Iterator[tuple[str, str, Ratio]]:
    """Those that compile least come first."""
    yield from matrices.muon(matrices.hidden_matrices(2, 512), device, budget)
    fused = torch.optim.AdamW(Problem(resnet50(), device).groups(), LR, fused=True)
    for compiled, way in enumerate(("eager", "compiled")):
        ways = bool(compiled), None
        steps = [end_to_end.training_step(end_to_end.transformer, device, own) for own in ways]
        yield f"a whole training step, {way}", "clip + fused AdamW", compare(*steps, device, budget)
        build = functools.partial(fo.Optimizer, compile=bool(compiled))
        named = Problem(resnet50(), device).named
        steps = [build(named.items(), tx).step for tx in twins.PAIRS["a rule before NAdam"]]
        yield f"a user's rule, {way}", "its built-in twin", compare(*steps, device, budget)
        named = Problem(resnet50(), device, torch.bfloat16).named
        steps = [build(named.items(), six_bytes.CHAINS["AdamW, int8"][0]).step, fused.step]
        yield f"int8 AdamW, {way}", "fused AdamW, float32", compare(*steps, device, budget)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the command without a GPU")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["resnet50", "gpt2"])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each comparison")
    parser.add_argument("--every-rule", action="store_true", help="also test each rule compiled")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    options = parser.parse_args()
    device = options.device
    if not torch.get_device_module(device).is_available():
        parser.error(f"torch {torch.__version__} finds no {device} device. Try --device cpu.")
    bandwidth = copy_bandwidth(device)
    model = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"\n{model}, torch {torch.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s.")
    columns = "workload", "dtype", "chain", "ours", "speed-up", "ours, ms", "torch, ms", "bandwidth"
    table("Against clip_grad_norm_ and fused AdamW", *columns)
    for workload, dtype in itertools.product(options.workloads, options.dtypes):
        mine, theirs = (Problem(WORKLOADS[workload](), device, DTYPES[dtype]) for _ in range(2))
        for name in ("adamw", "sam"):
            for way, ours, peer in pairs(mine, theirs, name):
                ratio = compare(ours, peer, device, options.seconds)
                share = least_bytes(mine, name == "sam") / (ratio.ours_ms / 1e3) / bandwidth
                line(workload, dtype, name, way, *cells(ratio), f"{share:.0%}")
    table("Other chains", "ours", "peer", "speed-up", "ours, ms", "peer, ms")
    for ours, peer, ratio in other_rows(device, options.seconds):
        line(ours, peer, *cells(ratio))
    # The tests come last, so that a time limit loses no figure.
    sys.exit(0 if options.no_tests else run_tests(device, options.every_rule))


if __name__ == "__main__":
    main()
