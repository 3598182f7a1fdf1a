"""GenForce's optimizer configs, with its builders' signatures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from .._adapter.optimizer import Optimizer
from ._dialects import only
from ._native import from_config
from ._reading import convert, parameters, read, section

__all__ = ["build_optimizer", "build_optimizers"]

_OPTIONS = {"sgd": ("momentum", "dampening", "nesterov"), "adam": ("betas", "eps", "amsgrad")}
_DEFAULTS: dict[str, dict[str, Any]] = {"sgd": {"momentum": 0.9}, "adam": {"raw_eps": True}}


@dataclass(frozen=True)
class _Rates:
    """The keys that all of GenForce's optimizers share."""

    base_lr: float
    base_wd: float = 0.0
    bias_lr_multiplier: float = 1.0
    bias_wd_multiplier: float = 1.0


def build_optimizer(
    config: Mapping[str, Any], model: nn.Module, *, compile: bool = False
) -> Optimizer:
    """SGD or TensorFlow's Adam, with one param group a parameter and multipliers for biases.

    Args:
        config: GenForce's `opt_type`, `base_lr` and the optimizer's other keys.
        model: The model.
        compile: As in `fo.Optimizer`.

    Examples:
        >>> from functorch_optim.config import genforce
        >>> config = {"opt_type": "Adam", "base_lr": 1e-3, "betas": (0.0, 0.99)}
        >>> len(genforce.build_optimizer(config, torch.nn.Linear(2, 2)).param_groups)
        2
    """
    given = section(config, "config")
    kind = convert(Literal["sgd", "adam"], given.get("opt_type"), "config.opt_type")
    given = only(given, ["opt_type", *parameters(_Rates), *_OPTIONS[kind]], "GenForce", "config")
    rates = read(_Rates, {key: given[key] for key in parameters(_Rates) if key in given}, "config")
    options = {**_DEFAULTS[kind], **{key: given[key] for key in _OPTIONS[kind] if key in given}}
    base = {"lr": rates.base_lr, "weight_decay": rates.base_wd}
    bias = {
        "lr": rates.base_lr * rates.bias_lr_multiplier,
        "weight_decay": rates.base_wd * rates.bias_wd_multiplier,
    }
    tx = from_config({"optimizer": {"name": kind, **base, **options}})
    groups = [
        {"params": [(name, param)], **(bias if "bias" in name else base)}
        for name, param in model.named_parameters()
    ]
    return Optimizer(groups, tx, compile=compile)


def build_optimizers(
    opt_config: Mapping[str, Any] | None, runner: Any, *, compile: bool = False
) -> None:
    """Fill `runner.optimizers` with an optimizer for each named model of `runner.models`.

    Empty entries are skipped. A name that has an optimizer already, or no model, raises
    `AttributeError`, and nothing is added.

    Args:
        opt_config: For each model's name, a config for `build_optimizer`.
        runner: An object with the dicts `models` and `optimizers`.
        compile: As in `fo.Optimizer`.
    """
    wanted = {name: config for name, config in (opt_config or {}).items() if name and config}
    for name in wanted:
        if name in runner.optimizers:
            raise AttributeError(f"The runner has an optimizer for {name!r} already.")
        if name not in runner.models:
            raise AttributeError(f"The runner has no model {name!r}, only {list(runner.models)}.")
    built = {n: build_optimizer(c, runner.models[n], compile=compile) for n, c in wanted.items()}
    runner.optimizers.update(built)
