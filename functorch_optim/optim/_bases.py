"""From the arguments of a class in `optim` to a chain and its `fo.Optimizer`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from .._adapter.groups.decay_placement import DECOUPLED
from .._adapter.groups.params import as_groups, module_of
from .._adapter.groups.reader import refuse_differentiable
from .._adapter.optimizer import Optimizer
from .._rule.transformation import GradientTransformation
from .._transforms.stages.rounding import stochastic_rounding
from .._trees.selectors import min_size
from .._wrappers.chain import chain
from .._wrappers.compression import compress_state

_OF_THE_ADAPTER = ("compile", "module", "step_in_backward", "replicas", "pipeline")
_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "differentiable")


class LikeTorch(Optimizer):
    """A class with the name, the arguments and the param groups of one of torch's."""

    _chain: ClassVar[Callable[..., GradientTransformation]]
    _stands_in = True

    def __init_subclass__(cls, chain: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__()
        if chain is not None:
            cls._chain = staticmethod(chain)
            namesake = getattr(torch.optim, cls.__name__)
            cls._torch_keys = frozenset(inspect.signature(namesake).parameters)

    def _build_from(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of the subclass's `__init__`, by name."""
        refuse_differentiable(type(self).__name__, arguments)
        not_for_the_chain = ("self", "params", *_OF_THE_ADAPTER, *_WITHOUT_EFFECT)
        options = {key: value for key, value in arguments.items() if key not in not_for_the_chain}
        tx = type(self)._chain(**options)

        shown = {key: arguments[key] for key in (*_WITHOUT_EFFECT, DECOUPLED) if key in arguments}
        if isinstance(self, torch.optim.AdamW):
            shown[DECOUPLED] = True
        # If the groups got these keys later, the first step would have to plan the chain again.
        groups = []
        for group in as_groups(arguments["params"]):
            groups.append(shown | group if isinstance(group, dict) else group)
        keywords = {key: arguments[key] for key in _OF_THE_ADAPTER}
        keywords["module"] = module_of(arguments["params"], arguments["module"])
        Optimizer.__init__(self, groups, tx, **keywords)
        self.defaults.update(shown | self.defaults)


class EightBit(Optimizer):
    """A class with int8 state that takes the calls of bitsandbytes and of torchao."""

    _stands_in = True

    def _build_from(self, tx: GradientTransformation, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of the subclass's `__init__`, by name."""
        has_other_bits = arguments["optim_bits"] not in (8, 32)
        clips = arguments["percentile_clipping"] != 100
        if has_other_bits or clips or arguments["args"] is not None:
            raise ValueError(
                f"{type(self).__name__} takes optim_bits, args and percentile_clipping only at "
                "their defaults. Pass each value as a keyword, and clip with "
                "fo.clip_by_global_norm in a chain."
            )
        stages: list[GradientTransformation]
        stages = [compress_state(tx, torch.int8, min_size(arguments["min_8bit_size"]))]
        if arguments["bf16_stochastic_round"]:
            stages.append(stochastic_rounding())
        keywords = {key: arguments[key] for key in _OF_THE_ADAPTER}
        Optimizer.__init__(self, arguments["params"], chain(*stages), **keywords)
