"""Optimizers and schedules by name."""

from collections.abc import Callable
from typing import Any, TypeVar

import functorch_optim

from .._rule.fields import Schedule
from .._rule.transformation import GradientTransformation
from ._reading import Section, fail, folded, inside, section, unknown

OptimizerFactory = TypeVar("OptimizerFactory", bound=Callable[..., GradientTransformation])
ScheduleFactory = TypeVar("ScheduleFactory", bound=Callable[..., Schedule])


def _key(name: object) -> str:
    return folded(name).replace("_", "").removesuffix("schedule")


class Registry:
    """The functions that one section of a config can name. A registration wins over a built-in."""

    def __init__(self, kind: str, built_in: str) -> None:
        self._kind = kind
        self._factories: dict[str, Callable[..., Any]] = {
            name: getattr(functorch_optim, name) for name in built_in.split()
        }

    def add(self, name: str, factory: Callable[..., Any]) -> None:
        if not (isinstance(name, str) and _key(name) and callable(factory)):
            raise ValueError(f'Register a name and a function, as in ("my_{self._kind}", build).')
        others = {known: f for known, f in self._factories.items() if _key(known) != _key(name)}
        self._factories = {**others, name: factory}

    def find(self, name: object, where: str) -> Callable[..., Any]:
        for known, factory in self._factories.items():
            if _key(known) == _key(name):
                return factory
        raise unknown(where, self._kind, name, self._factories)

    def split(
        self, value: Any, where: str, default: str | None = None
    ) -> tuple[Callable[..., Any], Section]:
        """The function that a section names, and its other keys. A bare name is a section too."""
        given = {"name": value} if isinstance(value, str) else section(value, where)
        name = given.pop("name", default)
        if name is None:
            raise fail(
                inside(where, "name"), f"is required. It has only: {', '.join(given) or 'nothing'}."
            )
        return self.find(name, inside(where, "name")), given


OPTIMIZERS = Registry(
    "optimizer",
    "adabelief adadelta adafactor adagrad adam adamax adamw adan ademamix adopt asgd dpsgd "
    "galore graft lamb lars lbfgs lion muon muon_with_adamw nadam normuon normuon_with_adamw "
    "novograd optimistic_adam polyak_sgd prodigy psgd_kron radam rmsprop rprop "
    "schedule_free_adamw schedule_free_sgd sgd shampoo sign_sgd soap sophia sparse_adam yogi",
)
SCHEDULES = Registry(
    "schedule",
    "constant_schedule cosine_decay_schedule cosine_onecycle_schedule exponential_decay "
    "inverse_sqrt_schedule join_schedules linear_onecycle_schedule linear_schedule "
    "piecewise_constant_schedule piecewise_interpolate_schedule polynomial_schedule "
    "sgdr_schedule warmup_constant_schedule warmup_cosine_decay_schedule "
    "warmup_exponential_decay_schedule warmup_stable_decay_schedule",
)
SAM_VARIANTS = Registry("SAM variant", "asam gsam sam")


def register_optimizer(name: str, factory: OptimizerFactory) -> OptimizerFactory:
    """Let configs name your own optimizer.

    The function's arguments become the section's keys, and its annotations their types. It gets
    `no_decay` as `mask`, and a schedule as `lr`.

    Args:
        name: What configs call it, in any letter case. It takes the place of a built-in one.
        factory: A function that returns a transformation. It is also what this returns.

    Examples:
        >>> from functorch_optim import config
        >>> def clipped_sgd(lr: float, bound: float = 1.0):
        ...     return fo.chain(fo.clip(bound), fo.sgd(lr))
        >>> _ = config.register_optimizer("clipped_sgd", clipped_sgd)
        >>> tx = config.from_config({"optimizer": {"name": "clipped_sgd", "lr": "1e-2"}})
    """
    OPTIMIZERS.add(name, factory)
    return factory


def register_schedule(name: str, factory: ScheduleFactory) -> ScheduleFactory:
    """Let configs name your own schedule.

    The function's arguments become the section's keys. Called `peak_value`, `init_value` or
    `value`, one gets the optimizer's `lr`; called `total_steps`, the length of the run.

    Args:
        name: What configs call it, in any letter case. It takes the place of a built-in one.
        factory: A function that returns a schedule. It is also what this returns.

    Examples:
        >>> from functorch_optim import config
        >>> def harmonic(init_value: float):
        ...     return fo.traceable(lambda count: init_value / (count + 1))
        >>> _ = config.register_schedule("harmonic", harmonic)
        >>> tx = config.from_config({"optimizer": {"name": "sgd", "lr": 1}, "schedule": "harmonic"})
    """
    SCHEDULES.add(name, factory)
    return factory
