"""torch.optim's classes, with its calls: `from functorch_optim import optim` is the only change.

Each takes the arguments of its namesake, and also the keywords of `fo.Optimizer`, such as
`compile`. `foreach`, `fused` and `capturable` choose among torch's kernels, and have no
effect here. Each is a subclass of its namesake. Any other name, such as
`lr_scheduler`, is torch's own.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ._adapter.classes import pop_adapter_keywords as _pop_adapter_keywords
from ._adapter.classes import with_adapter_arguments as _with_adapter_arguments
from ._adapter.groups.decay_placement import DECOUPLED as _DECOUPLED
from ._adapter.groups.params import Params as _Params
from ._adapter.groups.params import as_groups as _as_groups
from ._adapter.groups.params import module_of as _module_of
from ._adapter.groups.params import params_of as _params_of
from ._adapter.groups.reader import refuse_differentiable as _refuse_differentiable
from ._adapter.iterations import Limits as _Limits
from ._adapter.iterations import iterate as _iterate
from ._adapter.optimizer import Optimizer as _Optimizer
from ._transforms.first_order.adadelta import adadelta as _adadelta
from ._transforms.first_order.adafactor import adafactor as _adafactor
from ._transforms.first_order.adagrad import adagrad as _adagrad
from ._transforms.first_order.adam import adam as _adam
from ._transforms.first_order.adam import adamw as _adamw
from ._transforms.first_order.adamax import adamax as _adamax
from ._transforms.first_order.asgd import asgd as _asgd
from ._transforms.first_order.momentum import sgd as _sgd
from ._transforms.first_order.nadam import nadam as _nadam
from ._transforms.first_order.radam import radam as _radam
from ._transforms.first_order.rmsprop import rmsprop as _rmsprop
from ._transforms.first_order.rprop import rprop as _rprop
from ._transforms.first_order.sparse_adam import sparse_adam as _sparse_adam
from ._transforms.matrix.muon import muon as _muon
from ._transforms.objective.lbfgs import lbfgs as _lbfgs
from ._transforms.objective.zoom import scale_by_zoom_linesearch as _zoom
from ._transforms.stages.rounding import stochastic_rounding as _rounding
from ._trees.selectors import min_size as _min_size
from ._wrappers.chain import chain as _chain
from ._wrappers.compression import compress_state as _compress_state

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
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

_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "differentiable")


class _LikeTorch(_Optimizer):
    """Binds its arguments to the signature of torch's class, and builds the equal chain."""

    _signature: ClassVar[inspect.Signature]
    _build: ClassVar[Callable[..., Any]]
    _stands_in = True

    def __init_subclass__(cls, chain: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__()
        if chain is not None:
            cls._signature = inspect.signature(getattr(torch.optim, cls.__name__))
            cls._build = staticmethod(chain)
            cls._torch_keys = frozenset(cls._signature.parameters)

            def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
                _LikeTorch.__init__(self, *args, **kwargs)

            __init__.__signature__ = _with_adapter_arguments(cls._signature)  # type: ignore[attr-defined]
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, params: _Params, *args: Any, **kwargs: Any) -> None:
        keywords = _pop_adapter_keywords(kwargs, self._signature)
        call = self._signature.bind(params, *args, **kwargs)
        call.apply_defaults()
        options = {key: value for key, value in call.arguments.items() if key != "params"}
        _refuse_differentiable(type(self).__name__, options)
        tx = type(self)._build(**{k: v for k, v in options.items() if k not in _WITHOUT_EFFECT})
        shown = {key: options[key] for key in (*_WITHOUT_EFFECT, _DECOUPLED) if key in options}
        shown |= {_DECOUPLED: True} if isinstance(self, AdamW) else {}
        keywords["module"] = _module_of(params, keywords.get("module"))
        # If the groups got these keys later, the first step would have to plan the chain again.
        groups = [
            shown | group if isinstance(group, dict) else group for group in _as_groups(params)
        ]
        super().__init__(groups, tx, **keywords)
        self.defaults.update(shown | self.defaults)


class SGD(_LikeTorch, torch.optim.SGD, chain=_sgd):
    """`torch.optim.SGD`, on the chain `fo.sgd`."""


class Adam(_LikeTorch, torch.optim.Adam, chain=_adam):
    """`torch.optim.Adam`, on the chain `fo.adam`."""


class AdamW(Adam, torch.optim.AdamW, chain=_adamw):
    """`torch.optim.AdamW`, on the chain `fo.adamw`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, its decay stays decoupled when it loads a checkpoint of Adam's."""
        super().__setstate__(state)
        for group in self.param_groups:
            group[_DECOUPLED] = True


class Adamax(_LikeTorch, torch.optim.Adamax, chain=_adamax):
    """`torch.optim.Adamax`, on the chain `fo.adamax`."""


class NAdam(_LikeTorch, torch.optim.NAdam, chain=_nadam):
    """`torch.optim.NAdam`, on the chain `fo.nadam`."""


class RAdam(_LikeTorch, torch.optim.RAdam, chain=_radam):
    """`torch.optim.RAdam`, on the chain `fo.radam`."""


class RMSprop(_LikeTorch, torch.optim.RMSprop, chain=_rmsprop):
    """`torch.optim.RMSprop`, on the chain `fo.rmsprop`."""


class Adagrad(_LikeTorch, torch.optim.Adagrad, chain=_adagrad):
    """`torch.optim.Adagrad`, on the chain `fo.adagrad`."""

    def share_memory(self) -> None:
        """Create the sums, and move them to shared memory for workers that train together."""
        self._adapter.prepare(self, {})
        for param in _params_of(self.param_groups):
            if "sum" in self.state.get(param, ()):
                self.state[param]["sum"].share_memory_()


class Adadelta(_LikeTorch, torch.optim.Adadelta, chain=_adadelta):
    """`torch.optim.Adadelta`, on the chain `fo.adadelta`."""


class Rprop(_LikeTorch, torch.optim.Rprop, chain=_rprop):
    """`torch.optim.Rprop`, on the chain `fo.rprop`."""


class ASGD(_LikeTorch, torch.optim.ASGD, chain=_asgd):
    """`torch.optim.ASGD`, on the chain `fo.asgd`."""


class Adafactor(_LikeTorch, torch.optim.Adafactor, chain=_adafactor):
    """`torch.optim.Adafactor`, on the chain `fo.adafactor`."""


class Muon(_LikeTorch, torch.optim.Muon, chain=_muon):
    """`torch.optim.Muon`, on the chain `fo.muon`."""


class SparseAdam(_LikeTorch, torch.optim.SparseAdam, chain=_sparse_adam):
    """`torch.optim.SparseAdam`, on the chain `fo.sparse_adam`. It takes dense gradients too."""


class AdamW8bit(_Optimizer):
    """AdamW with int8 state, called as bitsandbytes' and torchao's classes of this name are.

    It is `fo.compress_state(fo.adamw(...), torch.int8)` for the parameters with `min_8bit_size`
    elements or more. `bf16_stochastic_round` adds `fo.stochastic_rounding`. `block_size`,
    `block_wise` and `is_paged` have no effect: a block has 64 values, and nothing is paged. It
    loads the checkpoints of `torch.optim.AdamW`, but not those of the two namesakes.
    """

    _stands_in = True

    def __init__(
        self,
        params: _Params,
        lr: float | torch.Tensor = 1e-3,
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
        **keywords: Any,
    ) -> None:
        if optim_bits not in (8, 32) or args is not None or percentile_clipping != 100:
            raise ValueError(
                "AdamW8bit takes optim_bits, args and percentile_clipping only at their defaults. "
                "Pass each value as a keyword, and clip with fo.clip_by_global_norm in a chain."
            )
        adamw = _adamw(lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        tx = _compress_state(adamw, torch.int8, _min_size(min_8bit_size))
        super().__init__(params, _chain(tx, *[_rounding()] * bf16_stochastic_round), **keywords)


class LBFGS(_Optimizer, torch.optim.LBFGS):
    """`torch.optim.LBFGS`, on the chain `fo.lbfgs`. A step is up to `max_iter` iterations.

    `max_eval` and `tolerance_change` are checked between iterations, so it may go on slightly
    longer than torch's. A checkpoint of torch's loads with `strict=False`, without its history.
    It has no `step_in_backward`.
    """

    def __init__(
        self,
        params: _Params,
        lr: float | torch.Tensor = 1,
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
    def _params(self) -> list[torch.Tensor]:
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


# These import as modules too, in the way of `os.path`.
for _name in ("lr_scheduler", "optimizer", "swa_utils"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"torch.optim.{_name}"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.optim, name)
