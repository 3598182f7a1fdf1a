"""Rules and plain stages as researchers write them, with no thought for the engine."""

import dataclasses
import math
import random
import types

import optree
import torch

import functorch_optim as fo

SETTINGS, HALF = types.SimpleNamespace(gain=0.5), 0.5


def softened(x, softness):
    return x / (x.abs() + softness * math.sqrt(HALF))


@fo.traceable
@dataclasses.dataclass(frozen=True)
class soft_momentum(fo.Rule):
    """Elementwise, through a helper and a constant."""

    memory: fo.Hyper = 0.5
    looks_ahead: bool = True

    def init_leaf(self, param):
        return {"m": torch.zeros_like(param)}

    def update_leaf(self, grad, state, param, s):
        m = torch.lerp(grad, state["m"], s.memory)
        return softened(m + grad if self.looks_ahead else m, 1.0), {"m": m}


@fo.traceable
class vote(fo.Rule):
    """Elementwise, with state that is no float, and that does not begin at zero."""

    def init_leaf(self, param):
        return {
            "votes": torch.ones_like(param, dtype=torch.int32),
            "rising": torch.zeros_like(param, dtype=torch.bool),
        }

    def update_leaf(self, grad, state, param, s):
        votes = state["votes"] + (state["rising"] == (grad > 0.01))
        return grad / votes, {"votes": votes, "rising": grad > 0.01}


@fo.traceable
class older_norm(fo.Rule):
    """Elementwise with a sum, and hands one scalar on as another."""

    sums = ("squares",)
    tree_scalars = {"norm": 1.0, "older": 1.0}

    def measure(self, grad, state, param, s):
        return (grad * grad + 1,)

    def scalars(self, s):
        return {"norm": s.squares.sqrt() + 1, "older": s.norm, "gain": s.older**-0.25}

    def update_leaf(self, grad, state, param, s):
        return grad * s.gain, {}


@fo.traceable
class delayed(fo.Rule):
    """Elementwise, and returns its arguments themselves."""

    def init_leaf(self, param):
        return {"last": param}

    def update_leaf(self, grad, state, param, s):
        return state["last"], {"last": grad}


@fo.traceable
class unit_norm(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad / (grad.norm() + 0.1), {}


@fo.traceable
class halved_if_matrix(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return (grad / 2 if grad.ndim == 2 else grad), {}


@fo.traceable
class by_size(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad / (1 + math.log1p(param.numel())), {}


@fo.traceable
class neighbours(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad + grad.roll(1) / 2, {}


@fo.traceable
class largest_in_a_sum(fo.Rule):
    sums = ("peaks",)

    def measure(self, grad, state, param, s):
        return (grad.square().sum().sqrt(),)

    def update_leaf(self, grad, state, param, s):
        return grad / (1 + s.peaks), {}


@fo.traceable
class momentum_if_large(fo.Rule):
    def init_leaf(self, param):
        return {"m": torch.zeros_like(param)} if param.numel() >= 16 else {}

    def update_leaf(self, grad, state, param, s):
        m = grad + state["m"] / 2 if state else grad
        return m, {"m": m} if state else {}


@fo.traceable
class column_statistics(fo.Rule):
    """Square state for matrices only, as Shampoo has."""

    def init_leaf(self, param):
        if param.ndim != 2:
            return {}
        return {"gram": torch.eye(param.shape[1], dtype=param.dtype, device=param.device)}

    def update_leaf(self, grad, state, param, s):
        if not state:
            return grad, {}
        gram = state["gram"] + grad.T @ grad
        return grad @ gram / gram.norm(), {"gram": gram}


@fo.traceable
class branches_on_a_value(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return (grad / 2 if grad.sum() > 0.01 else grad), {}


class reads_settings(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad * SETTINGS.gain, {}


@fo.traceable
class langevin(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad + torch.randn(grad.shape, dtype=grad.dtype, device=grad.device), {}


class coin(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad * random.random(), {}


def _heavy_ball(updates, previous, params):
    moves = optree.tree_map(lambda u, w, old: u - (w - old) / 2, updates, params, previous)
    return moves, params


def _every_other(updates, calls):
    """Takes the vectors out of each second step."""
    return optree.tree_map(lambda u: None if u.ndim == 1 and calls % 2 else u, updates), calls + 1


heavy_ball = fo.GradientTransformation(lambda params: params, _heavy_ball)
every_other = fo.GradientTransformation(lambda params: 0, _every_other)

ELEMENTWISE = [soft_momentum(), vote(), older_norm(), delayed(), momentum_if_large()]
WHOLE = [
    unit_norm(),
    halved_if_matrix(),
    by_size(),
    neighbours(),
    largest_in_a_sum(),
    column_statistics(),
]
UNCOMPILED = [branches_on_a_value(), reads_settings()]
RANDOM = [langevin(), coin()]
PLAIN = [heavy_ball, every_other]
DETERMINISTIC = [*ELEMENTWISE, *WHOLE, *UNCOMPILED, *PLAIN]


def name_of(tx):
    return {heavy_ball: "heavy_ball", every_other: "every_other"}.get(tx, type(tx).__name__)
