"""torch.optim's classes, with its calls: `from functorch_optim import optim` is the only change.

Each takes the arguments of its namesake, and also the keywords of `fo.Optimizer`, such as
`compile`. `foreach`, `fused` and `capturable` choose among torch's kernels, and have no
effect here. Each is a subclass of its namesake. Any other name, such as
`lr_scheduler`, is torch's own.
"""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh as _DeviceMesh
from torch.optim import Optimizer as Optimizer

from .._adapter.groups.decay_placement import DECOUPLED as _DECOUPLED
from .._adapter.groups.params import Params as _Params
from .._adapter.groups.params import as_groups as _as_groups
from .._adapter.groups.params import module_of as _module_of
from .._adapter.groups.params import params_of as _params_of
from .._adapter.iterations import Limits as _Limits
from .._adapter.iterations import iterate as _iterate
from .._adapter.optimizer import Optimizer as _Optimizer
from .._rule.fields import Schedule as _Schedule
from .._rule.transformation import GradientTransformation as _Transformation
from .._transforms.first_order.adadelta import adadelta as _adadelta
from .._transforms.first_order.adafactor import adafactor as _adafactor
from .._transforms.first_order.adagrad import adagrad as _adagrad
from .._transforms.first_order.adam import adam as _adam
from .._transforms.first_order.adam import adamw as _adamw
from .._transforms.first_order.adam import scale_by_adam as _scale_by_adam
from .._transforms.first_order.adamax import adamax as _adamax
from .._transforms.first_order.asgd import asgd as _asgd
from .._transforms.first_order.momentum import sgd as _sgd
from .._transforms.first_order.nadam import nadam as _nadam
from .._transforms.first_order.radam import radam as _radam
from .._transforms.first_order.rmsprop import rmsprop as _rmsprop
from .._transforms.first_order.rprop import rprop as _rprop
from .._transforms.first_order.sparse_adam import sparse_adam as _sparse_adam
from .._transforms.matrix.muon import muon as _muon
from .._transforms.objective.lbfgs import lbfgs as _lbfgs
from .._transforms.objective.zoom import scale_by_zoom_linesearch as _zoom
from .._transforms.stages.scaling import scale_by_learning_rate as _descent
from .._wrappers.chain import chain as _chain
from ._bases import EightBit as _EightBit
from ._bases import LikeTorch as _LikeTorch

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adam8bit",
    "AdamW",
    "AdamW8bit",
    "Adamax",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
]

_Rate: TypeAlias = float | Tensor | _Schedule
_Ranks: TypeAlias = torch.distributed.ProcessGroup | _DeviceMesh | None


class SGD(_LikeTorch, torch.optim.SGD, chain=_sgd):
    """`torch.optim.SGD`, on the chain `fo.sgd`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class Adam(_LikeTorch, torch.optim.Adam, chain=_adam):
    """`torch.optim.Adam`, on the chain `fo.adam`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class AdamW(Adam, torch.optim.AdamW, chain=_adamw):
    """`torch.optim.AdamW`, on the chain `fo.adamw`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, its decay stays decoupled when it loads a checkpoint of Adam's."""
        super().__setstate__(state)
        for group in self.param_groups:
            group[_DECOUPLED] = True


class Adamax(_LikeTorch, torch.optim.Adamax, chain=_adamax):
    """`torch.optim.Adamax`, on the chain `fo.adamax`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class NAdam(_LikeTorch, torch.optim.NAdam, chain=_nadam):
    """`torch.optim.NAdam`, on the chain `fo.nadam`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class RAdam(_LikeTorch, torch.optim.RAdam, chain=_radam):
    """`torch.optim.RAdam`, on the chain `fo.radam`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class RMSprop(_LikeTorch, torch.optim.RMSprop, chain=_rmsprop):
    """`torch.optim.RMSprop`, on the chain `fo.rmsprop`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class Adagrad(_LikeTorch, torch.optim.Adagrad, chain=_adagrad):
    """`torch.optim.Adagrad`, on the chain `fo.adagrad`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())

    def share_memory(self) -> None:
        """Create the sums, and move them to shared memory for workers that train together."""
        self._adapter.prepare(self, {})
        for param in _params_of(self.param_groups):
            if "sum" in self.state.get(param, ()):
                self.state[param]["sum"].share_memory_()


class Adadelta(_LikeTorch, torch.optim.Adadelta, chain=_adadelta):
    """`torch.optim.Adadelta`, on the chain `fo.adadelta`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class Rprop(_LikeTorch, torch.optim.Rprop, chain=_rprop):
    """`torch.optim.Rprop`, on the chain `fo.rprop`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class ASGD(_LikeTorch, torch.optim.ASGD, chain=_asgd):
    """`torch.optim.ASGD`, on the chain `fo.asgd`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 0.01,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class Adafactor(_LikeTorch, torch.optim.Adafactor, chain=_adafactor):
    """`torch.optim.Adafactor`, on the chain `fo.adafactor`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class Muon(_LikeTorch, torch.optim.Muon, chain=_muon):
    """`torch.optim.Muon`, on the chain `fo.muon`."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class SparseAdam(_LikeTorch, torch.optim.SparseAdam, chain=_sparse_adam):
    """`torch.optim.SparseAdam`, on the chain `fo.sparse_adam`. It takes dense gradients too."""

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        self._build_from(locals())


class AdamW8bit(_EightBit):
    """AdamW with int8 state, called as bitsandbytes' and torchao's classes of this name are.

    It is `fo.compress_state(fo.adamw(...), torch.int8)` for the parameters with `min_8bit_size`
    elements or more. `bf16_stochastic_round` adds `fo.stochastic_rounding`. `block_size`,
    `block_wise` and `is_paged` have no effect: a block has 64 values, and nothing is paged. It
    loads the checkpoints of both namesakes, and those of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        tx = _adamw(lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        self._build_from(tx, locals())


class Adam8bit(_EightBit):
    """Adam with int8 state. It is `AdamW8bit`, but has no weight decay by default.

    Its namesakes disagree about a weight decay: bitsandbytes decouples it, and torchao adds it to
    the gradient. So a weight decay needs `decoupled_weight_decay=True` or `False`.
    """

    def __init__(
        self,
        params: _Params,
        lr: _Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        decoupled_weight_decay: bool | None = None,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = False,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: _Ranks = None,
        pipeline: _Ranks = None,
    ) -> None:
        module = _module_of(params, module)
        params = _as_groups(params)
        tx: _Transformation
        if decoupled_weight_decay is None:
            _refuse_decay(weight_decay, params)
            # Without a stage for it, a decay from a later group or from a checkpoint raises too.
            tx = _chain(_scale_by_adam(betas=betas, eps=eps, amsgrad=amsgrad), _descent(lr))
        else:
            build = _adamw if decoupled_weight_decay else _adam
            tx = build(lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        self._build_from(tx, locals())


def _refuse_decay(weight_decay: float, groups: list[dict[str, Any]]) -> None:
    if weight_decay or any(group.get("weight_decay") for group in groups):
        raise ValueError(
            "Adam8bit got a weight decay, which bitsandbytes decouples and torchao adds to the "
            "gradient. Pass decoupled_weight_decay=True for bitsandbytes' meaning, or False for "
            "torchao's."
        )


class LBFGS(_Optimizer, torch.optim.LBFGS):
    """`torch.optim.LBFGS`, on the chain `fo.lbfgs`. A step is up to `max_iter` iterations.

    `max_eval` and `tolerance_change` are checked between iterations, so it may go on slightly
    longer than torch's. A checkpoint of torch's loads with `strict=False`, without its history.
    It has no `step_in_backward`.
    """

    def __init__(
        self,
        params: _Params,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        compile: bool = False,
        module: torch.nn.Module | None = None,
        replicas: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        module = _module_of(params, module)
        groups = _as_groups(params)
        given = _only_group(groups)
        options = {
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        chosen: dict[str, Any] = {key: given.get(key, value) for key, value in options.items()}
        tx = _like_torchs_lbfgs(lr, chosen["history_size"], chosen["line_search_fn"])
        super().__init__(groups, tx, compile=compile, module=module, replicas=replicas)
        self.defaults.update(chosen)
        self.param_groups[0].update(chosen)

    # Subclasses of torch's class, and trainers, call private methods that read these two.
    _numel_cache = None

    @functools.cached_property
    def _params(self) -> list[Tensor]:
        return _params_of(self.param_groups)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Iterate until a limit or a tolerance is met, and return the first loss."""
        group = _only_group(self.param_groups)
        for key in ("history_size", "line_search_fn"):
            if group[key] != self.defaults[key]:
                raise ValueError(
                    f"LBFGS was built with {key}={self.defaults[key]!r}, but its param group now "
                    f"has {group[key]!r}. Build a new optimizer with that."
                )
        return _iterate(self, closure, _Limits(*[group[key] for key in _Limits._fields]))


def _only_group(groups: list[dict[str, Any]]) -> dict[str, Any]:
    if len(groups) != 1:
        raise ValueError("LBFGS takes one param group, as torch's does. Join them.")
    return groups[0]


def _like_torchs_lbfgs(lr: Any, history_size: int, line_search_fn: str | None) -> Any:
    if line_search_fn not in (None, "strong_wolfe"):
        raise ValueError(f"line_search_fn must be 'strong_wolfe' or None, not {line_search_fn!r}.")
    search = _zoom(25, stepsize_precision=0.0, initial_guess_strategy="one")
    return _lbfgs(
        lr,
        memory_size=history_size,
        min_curvature=1e-10,
        linesearch=search if line_search_fn else None,
    )


# These import as modules too, in the way of `os.path`. The stubs here tell editors so.
for _name in ("lr_scheduler", "optimizer", "swa_utils"):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[f"torch.optim.{_name}"]

if TYPE_CHECKING:
    from . import lr_scheduler as lr_scheduler
    from . import optimizer as optimizer
    from . import swa_utils as swa_utils
else:  # A type checker that saw this would accept any misspelled name.

    def __getattr__(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(torch.optim, name)
