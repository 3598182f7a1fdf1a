"""The pure update against the same formulas written by hand, as in a researcher's own loop."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import functorch_optim as fo

from .contenders import DECAY, LR, MAX_NORM, Problem, Step, chain, optax_chain, pure
from .end_to_end import small_network
from .shapes import WORKLOADS
from .timing import Ratio, compare

Tensors = dict[str, Tensor]


def first_state(params: Tensors, count: Any) -> Any:
    return count, *[{name: torch.zeros_like(w) for name, w in params.items()} for _ in range(2)]


def clip_and_adamw(grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
    t, old_m, old_v = state[0] + 1, *state[1:]
    norm = torch.stack([g.square().sum() for g in grads.values()]).sum().sqrt()
    factor = (MAX_NORM / (norm + 1e-6)).clamp(max=1)
    bias1, bias2, new, m, v = 1 - 0.9**t, 1 - 0.999**t, {}, {}, {}
    for name, w in params.items():
        g = grads[name] * factor
        m[name] = 0.9 * old_m[name] + 0.1 * g
        v[name] = 0.999 * old_v[name] + 0.001 * g * g
        update = (m[name] / bias1) / ((v[name] / bias2).sqrt() + 1e-8)
        new[name] = w - LR * (update + DECAY * w if w.ndim >= 2 else update)
    return new, (t, m, v)


def by_hand(problem: Problem) -> Step:
    state = first_state(problem.weights, 0)

    def step() -> None:
        nonlocal state
        problem.weights, state = clip_and_adamw(problem.grads, state, problem.weights)

    return step


def _compiled_whole(device: str, is_ours: bool) -> Step:
    torch.manual_seed(0)
    model, inputs, targets = (part.to(device) for part in small_network())
    params, tx = fo.detach(dict(model.named_parameters())), chain("adamw")
    # A count that is a Python number would compile anew.
    state = tx.init(params) if is_ours else first_state(params, torch.zeros((), device=device))

    def loss(params: Tensors) -> Tensor:
        logits = torch.func.functional_call(model, params, inputs)
        return torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)

    def ours(params: Tensors, state: Any) -> Any:
        updates, state = tx.update(torch.func.grad(loss)(params), state, params)
        return fo.apply_updates(params, updates), state

    def theirs(params: Tensors, state: Any) -> Any:
        return clip_and_adamw(torch.func.grad(loss)(params), state, params)

    compiled = torch.compile(ours if is_ours else theirs, fullgraph=True)

    def step() -> None:
        nonlocal params, state
        params, state = compiled(params, state)

    return step


def _jitted_whole() -> Step:
    import jax
    import optax

    torch.manual_seed(0)
    model, inputs, targets = small_network()
    params = {name: jax.numpy.array(w.detach().numpy()) for name, w in model.named_parameters()}
    batch = jax.numpy.array(inputs.numpy()), jax.nn.one_hot(targets.numpy(), 10)
    tx = optax_chain(params)
    state = tx.init(params)

    def loss(params: Any, x: Any, labels: Any) -> Any:
        for layer in (0, 2, 4):
            x = (jax.nn.relu(x) if layer else x) @ params[f"{layer}.weight"].T
            x += params[f"{layer}.bias"]
        return optax.softmax_cross_entropy(x, optax.smooth_labels(labels, 0.1)).mean()

    @jax.jit
    def jitted(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    def step() -> None:
        nonlocal params, state
        params, state = jax.block_until_ready(jitted(params, state, batch))

    return step


def compared(workloads: list[str], device: str, budget: float) -> Iterator[tuple[str, str, Ratio]]:
    for name in workloads:
        steps = (build(Problem(WORKLOADS[name](), device)) for build in (pure, by_hand))
        yield name, "by hand", compare(*steps, device, budget)
    whole, ours = "compiled whole, with a small network", _compiled_whole(device, True)
    yield whole, "by hand", compare(ours, _compiled_whole(device, False), device, budget)
    if device == "cpu":
        yield whole, "jax.jit with Optax", compare(ours, _jitted_whole(), device, budget)
