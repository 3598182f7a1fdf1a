"""A user's script. `test_packaging.py` checks it with mypy --strict."""

from dataclasses import dataclass
from typing import Annotated, assert_type

import torch
from torch import Tensor

import functorch_optim as fo
from functorch_optim.config import dlk, from_config


@dataclass(frozen=True)
class soft_sign(fo.Rule):
    softness: Annotated[fo.Hyper, fo.Range(above=0)] = 1.0
    mask: fo.Mask | None = None

    def update_leaf(
        self, grad: Tensor, state: dict[str, Tensor], param: Tensor, s: fo.Scalars
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return grad / (grad.abs() + s.softness), {}


def build(schedule: fo.Schedule, head: fo.Selector) -> fo.GradientTransformation:
    tx = fo.chain(fo.zero_nans(), soft_sign(0.5), fo.sam(rho=0.1), fo.adamw(schedule, mask=~head))
    return fo.apply_if_finite(fo.with_groups(tx, {"head": fo.Group(head, lr=fo.times(2))}))


def main(model: torch.nn.Module, x: Tensor) -> None:
    tx = build(fo.cosine_decay_schedule(1e-3, 100), fo.glob("*bias") | fo.min_ndim(3))
    params: dict[str, Tensor] = {name: p.detach() for name, p in model.named_parameters()}
    updates, state = tx.update(params, tx.init(params), params, grad_fn=lambda w: w)
    assert_type(fo.apply_updates(params, updates), dict[str, Tensor])
    assert_type(fo.make_step(tx, compile=True)(params, state, params)[0], dict[str, Tensor])
    assert_type(fo.metrics(state)["lr"], Tensor)
    optimizer = fo.Optimizer(model, from_config({"optimizer": "adam"}, total_steps=10))
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    assert_type(optimizer.step(lambda: x.sum()), Tensor)
    with optimizer.second_pass() as needed:
        assert_type(needed, bool)
    updater = fo.Updater(model, dlk.build_optimizer("sgd", {}, model), "norm", 1.0, sam=fo.sam())
    assert_type(updater.apply(lambda: x.sum()), Tensor)
    print(fo.describe(fo.partition({"all": (None, fo.lion(1e-4))}), model).rows[0].name)
