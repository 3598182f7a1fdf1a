"""OpenOCR's optimizer and scheduler configs, with its builder's signature."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from .._adapter.groups.params import Params
from .._adapter.optimizer import Optimizer
from ._dialects import check_torch_class, torch_arguments
from ._native import from_config
from ._openocr_schedulers import build_scheduler
from ._reading import convert, section

__all__ = ["build_optimizer"]


def build_optimizer(
    optim_config: Mapping[str, Any],
    lr_scheduler_config: Mapping[str, Any],
    epochs: int,
    step_each_epoch: int,
    model: Params,
    *,
    compile: bool = False,
) -> tuple[Optimizer, LRScheduler]:
    """An optimizer, and a torch scheduler to step after every batch.

    `warmup_epoch` counts epochs in every schedule. OpenOCR itself counts it in steps in `StepLR`
    and `MultiStepLR`.

    Args:
        optim_config: The torch class's `name`, its arguments, and `filter_bias_and_bn`.
        lr_scheduler_config: The schedule's `name` and its keys.
        epochs: The length of the run.
        step_each_epoch: The number of batches in an epoch.
        model: The model, or its parameters.
        compile: As in `fo.Optimizer`.

    Examples:
        >>> from functorch_optim.config import openocr
        >>> optimizer, scheduler = openocr.build_optimizer(
        ...     {"name": "AdamW", "lr": 6.5e-4, "weight_decay": 0.05, "filter_bias_and_bn": True},
        ...     {"name": "OneCycleLR", "warmup_epoch": 1.5, "cycle_momentum": False},
        ...     epochs=20,
        ...     step_each_epoch=10,
        ...     model=torch.nn.Linear(2, 2),
        ... )
        >>> [group["weight_decay"] for group in optimizer.param_groups]
        [0.0, 0.05]
    """
    given = torch_arguments(section(optim_config, "optimizer"))
    filtered = convert(bool, given.pop("filter_bias_and_bn", False), "optimizer.filter_bias_and_bn")
    check_torch_class(given.get("name"), "optimizer.name")
    tx, params = from_config({"optimizer": given}), model
    if isinstance(model, nn.Module):
        decay = convert(float, given.get("weight_decay", 0), "optimizer.weight_decay")
        params = _decay_groups(model) if filtered and decay > 0 else model.named_parameters()
    optimizer = Optimizer(params, tx, compile=compile)
    return optimizer, build_scheduler(lr_scheduler_config, optimizer, epochs, step_each_epoch)


def _decay_groups(model: nn.Module) -> list[dict[str, Any]]:
    listed: Any = getattr(model, "no_weight_decay", tuple)
    parts = list(listed())
    spared: list[Any] = []
    decayed: list[Any] = []
    for name, param in model.named_parameters():
        if param.requires_grad:
            skip = param.ndim <= 1 or name.endswith(".bias") or any(part in name for part in parts)
            (spared if skip else decayed).append((name, param))
    return [{"params": spared, "weight_decay": 0.0}, {"params": decayed}]
