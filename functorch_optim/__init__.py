"""JAX-style optimizers for PyTorch: pure, composable, compiled, and drop-in."""

from ._adapter.optimizer import Optimizer
from ._core.chain import chain, named
from ._core.checkpoint import load_state_dict, state_dict
from ._core.fields import Hyper, Range, Schedule
from ._core.formula import Scalars
from ._core.numerics import safe_sqrt
from ._core.selectors import Mask, Selector, glob, instance_of, min_ndim, regex
from ._core.state import metrics
from ._core.transformation import GradientTransformation, Rule
from ._core.trees import apply_updates, detach, global_norm
from ._engine.step import make_step
from ._optimizers.from_torch import adam, adamw, sgd
from ._schedules.decays import (
    constant_schedule,
    cosine_decay_schedule,
    linear_schedule,
    polynomial_schedule,
)
from ._schedules.warmups import warmup_cosine_decay_schedule
from ._transforms.adam import scale_by_adam
from ._transforms.clipping import clip, clip_by_global_norm
from ._transforms.decay import add_decayed_weights
from ._transforms.momentum import trace
from ._transforms.sam import sam
from ._transforms.scaling import scale, scale_by_learning_rate

__all__ = [
    "GradientTransformation",
    "Hyper",
    "Mask",
    "Optimizer",
    "Range",
    "Rule",
    "Scalars",
    "Schedule",
    "Selector",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "detach",
    "glob",
    "global_norm",
    "instance_of",
    "linear_schedule",
    "load_state_dict",
    "make_step",
    "metrics",
    "min_ndim",
    "named",
    "polynomial_schedule",
    "regex",
    "safe_sqrt",
    "sam",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "sgd",
    "state_dict",
    "trace",
    "warmup_cosine_decay_schedule",
]
