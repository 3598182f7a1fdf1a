"""Peak memory above the parameters, the gradients and the state."""

import json
import pathlib
import tempfile

import torch

import functorch_optim as fo

from .contenders import Problem


def extra_memory(problem: Problem, tx: fo.GradientTransformation, compiled: bool) -> float:
    """From construction through three steps, as a share of the parameters' size."""

    def run() -> fo.Optimizer:
        optimizer = fo.Optimizer(problem.named.items(), tx, compile=compiled)
        for _ in range(3):
            optimizer.step(problem.set_grads)
        return optimizer

    run()  # the compiler's own memory is not the step's
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        optimizer = run()
    with tempfile.TemporaryDirectory() as folder:
        trace = pathlib.Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    held = peak = 0
    on_cpu = problem.device.type == "cpu"
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"]):
        if (event["args"]["Device Type"] == 0) == on_cpu:
            held += event["args"]["Bytes"]
            peak = max(peak, held)
    state = {t.data_ptr(): t.nbytes for entry in optimizer.state.values() for t in entry.values()}
    return (peak - sum(state.values())) / sum(param.nbytes for param in problem.params)
