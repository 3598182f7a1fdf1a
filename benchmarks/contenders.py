"""Every way to take one step with a global-norm clip. Each builder returns the step to time."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import functorch_optim as fo

from .shapes import Shapes

LR, DECAY, MAX_NORM, RHO = 1e-3, 0.1, 1.0, 0.05
Step = Callable[[], Any]


class Problem:
    """Weights and gradients. Each contender gets its own, with the same values."""

    def __init__(self, shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def draw(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, generator=generator, device=device).mul_(0.02).to(dtype)

        self.device = torch.device(device)
        self.weights = {name: draw(shape) for name, shape in shapes.items()}
        self.grads = {name: draw(shape) for name, shape in shapes.items()}
        self.named = {name: nn.Parameter(w) for name, w in self.weights.items()}
        self.params = list(self.named.values())
        self.set_grads()

    def set_grads(self) -> None:
        """Stands in for a backward pass."""
        for param, grad in zip(self.params, self.grads.values(), strict=True):
            param.grad = grad

    def groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [p for p in self.params if p.ndim >= 2], "weight_decay": DECAY},
            {"params": [p for p in self.params if p.ndim < 2], "weight_decay": 0.0},
        ]

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.params, MAX_NORM)


Builder = Callable[[Problem], Step]


def chain(name: str) -> fo.GradientTransformation:
    if name == "spikes":
        return fo.skip_spikes(chain("adamw"))
    if name == "monitor":
        return fo.monitor(chain("adamw"))
    if name == "norms":
        watched = fo.track_norms("grads"), chain("adamw"), fo.track_norms("updates")
        return fo.skip_spikes(fo.chain(*watched))
    sam = [fo.sam(RHO)] if name == "sam" else []
    options = {"decoupled_weight_decay": True} if name == "nadam" else {}
    build = getattr(fo, "adamw" if sam else name)
    optimizer = build(LR, weight_decay=DECAY, mask=fo.min_ndim(2), **options)
    return fo.chain(fo.clip_by_global_norm(MAX_NORM), *sam, optimizer)


def compiles(device: torch.device | str) -> bool:
    """The manual's advice: the default on a CPU, and `compile=True` on a GPU."""
    return torch.device(device).type != "cpu"


def adapter(problem: Problem, name: str = "adamw", compiled: bool | None = None) -> Step:
    compiled = compiles(problem.device) if compiled is None else compiled
    optimizer = fo.Optimizer(problem.named.items(), chain(name), compile=compiled)
    return functools.partial(optimizer.step, problem.set_grads) if name == "sam" else optimizer.step


def without_native(problem: Problem, compiled: bool = False) -> Step:
    """Our step as a platform without the native step takes it. The first step decides that."""
    step = adapter(problem, compiled=compiled)
    with mock.patch("functorch_optim._native.platform.target", lambda: None):
        step()
    return step


def without_clip(problem: Problem) -> Step:
    tx = fo.adamw(LR, weight_decay=DECAY, mask=fo.min_ndim(2))
    return fo.Optimizer(problem.named.items(), tx, compile=compiles(problem.device)).step


def deepspeed(problem: Problem) -> Step:
    """It builds its kernel for this processor. It has no clip."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    step: Step = DeepSpeedCPUAdam(problem.groups(), LR).step
    return step


def in_place(problem: Problem) -> Step:
    tx = chain("adamw")
    step, state = fo.make_step(tx, compile=compiles(problem.device)), tx.init(problem.weights)
    return lambda: step(problem.grads, state, problem.weights)


def pure(problem: Problem, name: str = "adamw") -> Step:
    tx = chain(name)
    state = tx.init(problem.weights)

    def step() -> None:
        nonlocal state
        updates, state = tx.update(problem.grads, state, problem.weights)
        problem.weights = fo.apply_updates(problem.weights, updates)

    return step


def clipped(build: Callable[..., Any], **options: Any) -> Builder:
    """`clip_grad_norm_`, then an optimizer with torch's interface."""

    def builder(problem: Problem) -> Step:
        optimizer = build(problem.groups(), lr=LR, **options)

        def step() -> None:
            problem.clip()
            optimizer.step()

        return step

    return builder


def torch_compiled(problem: Problem) -> Step:
    return torch.compile(clipped(torch.optim.AdamW, foreach=True)(problem))


def floor(problem: Problem) -> Step:
    """The least memory traffic that clip + AdamW can have. It does not clip."""
    optimizer = torch.optim.AdamW(problem.groups(), lr=LR, fused=True)
    flat = torch.cat([grad.flatten() for grad in problem.grads.values()])
    parts = flat.split([param.numel() for param in problem.params])
    for param, part in zip(problem.params, parts, strict=True):
        param.grad = part.view_as(param)
    problem.grads.clear()

    def step() -> None:
        flat.sum()
        optimizer.step()

    return step


def heavyball(problem: Problem) -> Step:
    import heavyball

    clip = functools.partial(heavyball.utils.global_l2norm_clip, clip_at=MAX_NORM)
    optimizer = heavyball.AdamW(problem.groups(), LR, (0.9, 0.999), gradient_clipping=clip)

    def step() -> None:
        problem.set_grads()  # it takes them away
        optimizer.step()

    return step


def torchopt(problem: Problem, inplace: bool) -> Step:
    import torchopt

    # No decay mask: in TorchOpt 0.7.3 one that leaves out a parameter raises.
    accelerated = torchopt.accelerated_op_available(problem.device)
    adamw = torchopt.adamw(LR, weight_decay=DECAY, use_accelerated_op=accelerated)
    tx = torchopt.chain(torchopt.clip_grad_norm(MAX_NORM), adamw)
    state = tx.init(problem.weights)

    def step() -> None:
        nonlocal state
        # In place it overwrites the gradients with the updates, which costs it nothing here.
        updates, state = tx.update(problem.grads, state, params=problem.weights, inplace=inplace)
        problem.weights = torchopt.apply_updates(problem.weights, updates, inplace=inplace)

    return step


def optax_chain(params: dict[str, Any]) -> Any:
    import optax

    mask = {name: w.ndim >= 2 for name, w in params.items()}
    return optax.chain(
        optax.clip_by_global_norm(MAX_NORM), optax.adamw(LR, weight_decay=DECAY, mask=mask)
    )


def optax(problem: Problem) -> Step:
    import jax
    import optax

    device = jax.devices("gpu" if problem.device.type == "cuda" else "cpu")[0]
    params, grads = (
        {name: jax.device_put(x.cpu().numpy().copy(), device) for name, x in tree.items()}
        for tree in (problem.weights, problem.grads)
    )
    tx = optax_chain(params)
    state = tx.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def jitted(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step() -> None:
        nonlocal params, state
        params, state = jax.block_until_ready(jitted(params, state, grads))

    return step


def collection_sam(problem: Problem, foreach: bool) -> Step:
    import pytorch_optimizer

    def fused(groups: Any, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, lr=LR, fused=True)

    optimizer = pytorch_optimizer.SAM(problem.groups(), fused, rho=RHO, foreach=foreach or None)

    def step() -> None:
        problem.clip()
        optimizer.first_step(zero_grad=True)
        problem.set_grads()
        problem.clip()
        optimizer.second_step()

    return step
