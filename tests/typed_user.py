"""A user's script. `test_packaging.py` checks it with mypy --strict."""

from dataclasses import dataclass
from typing import Annotated, assert_type

import torch
from torch import Tensor

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim.config import dlk, from_config
from functorch_optim.optim.lr_scheduler import LambdaLR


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


def with_the_changed_import(model: torch.nn.Module) -> optim.Optimizer:
    """Under --strict, an `ignore` for which there is no such error is an error itself."""
    optimizer = optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), compile=True)
    assert_type(optim.lr_scheduler.StepLR(optimizer, 10), torch.optim.lr_scheduler.StepLR)
    assert_type(LambdaLR(optimizer, lambda step: 1.0), torch.optim.lr_scheduler.LambdaLR)
    assert_type(optim.swa_utils.SWALR(optimizer, 0.1), torch.optim.swa_utils.SWALR)
    assert_type(fo.optim.SGD(model, fo.linear_schedule(0.1, 0.0, 9)), optim.SGD)
    optim.AdamW(model.parameters(), lr="fast")  # type: ignore[arg-type]
    optim.AdamW(model.parameters(), wieght_decay=0.1)  # type: ignore[call-arg]
    optim.Adam8bit(model.parameters(), compiled=True)  # type: ignore[call-arg]
    optim.AdamV(model.parameters())  # type: ignore[attr-defined]
    optimizer.reindex(torch.ones(1), torch.ones(2), [0, -1])
    return optimizer
