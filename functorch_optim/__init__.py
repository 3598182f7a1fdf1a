"""JAX-style optimizers for PyTorch: pure, composable, compiled, and drop-in."""

from ._adapter.optimizer import Optimizer
from ._core.chain import chain, named
from ._core.checkpoint import load_state_dict, state_dict
from ._core.evaluation import eval_params
from ._core.fields import Hyper, Range, Schedule
from ._core.formula import Scalars
from ._core.numerics import safe_sqrt
from ._core.selectors import Mask, Selector, glob, instance_of, min_ndim, regex
from ._core.state import metrics
from ._core.transformation import GradientTransformation, Rule
from ._core.trees import apply_updates, detach, global_norm
from ._engine.step import make_step
from ._grouping.description import describe
from ._grouping.groups import Group, times, with_groups
from ._grouping.layer_decay import with_layer_decay
from ._grouping.parts import freeze, masked, partition
from ._optimizers.from_optax import (
    adabelief,
    adan,
    ademamix,
    lamb,
    lars,
    lion,
    novograd,
    prodigy,
    schedule_free_adamw,
    yogi,
)
from ._optimizers.torch_adams import adam, adamax, adamw, nadam, radam
from ._optimizers.torch_others import adadelta, adafactor, adagrad, asgd, muon, rmsprop, rprop, sgd
from ._schedules.decays import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    linear_schedule,
    polynomial_schedule,
)
from ._schedules.phases import (
    cosine_onecycle_schedule,
    join_schedules,
    linear_onecycle_schedule,
    piecewise_constant_schedule,
    sgdr_schedule,
)
from ._schedules.warmups import (
    inverse_sqrt_schedule,
    warmup_cosine_decay_schedule,
    warmup_stable_decay_schedule,
)
from ._transforms.adafactor import scale_by_adafactor
from ._transforms.adam import scale_by_adam
from ._transforms.adam_successors import (
    scale_by_adan,
    scale_by_ademamix,
    scale_by_belief,
    scale_by_yogi,
)
from ._transforms.adam_variants import scale_by_adamax, scale_by_nadam, scale_by_radam
from ._transforms.asgd import scale_by_asgd
from ._transforms.clipping import adaptive_grad_clip, clip, clip_by_block_rms, clip_by_global_norm
from ._transforms.conditioning import centralize, zero_nans
from ._transforms.decay import add_decayed_weights
from ._transforms.gates import apply_if_finite, multi_steps
from ._transforms.layerwise import scale_by_novograd, scale_by_trust_ratio
from ._transforms.momentum import ema, trace
from ._transforms.muon import scale_by_muon
from ._transforms.noise import add_noise
from ._transforms.prodigy import scale_by_prodigy
from ._transforms.rms import scale_by_adadelta, scale_by_rms, scale_by_rss
from ._transforms.sam import asam, gsam, sam
from ._transforms.scaling import scale, scale_by_learning_rate
from ._transforms.schedule_free import scale_by_schedule_free
from ._transforms.signs import scale_by_lion, scale_by_rprop
from ._transforms.weights import average_weights, compensate_rounding, lookahead
from ._updater.updater import Updater

__all__ = [
    "GradientTransformation",
    "Group",
    "Hyper",
    "Mask",
    "Optimizer",
    "Range",
    "Rule",
    "Scalars",
    "Schedule",
    "Selector",
    "Updater",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "apply_if_finite",
    "apply_updates",
    "asam",
    "asgd",
    "average_weights",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "compensate_rounding",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "describe",
    "detach",
    "ema",
    "eval_params",
    "exponential_decay",
    "freeze",
    "glob",
    "global_norm",
    "gsam",
    "instance_of",
    "inverse_sqrt_schedule",
    "join_schedules",
    "lamb",
    "lars",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_state_dict",
    "lookahead",
    "make_step",
    "masked",
    "metrics",
    "min_ndim",
    "multi_steps",
    "muon",
    "nadam",
    "named",
    "novograd",
    "partition",
    "piecewise_constant_schedule",
    "polynomial_schedule",
    "prodigy",
    "radam",
    "regex",
    "rmsprop",
    "rprop",
    "safe_sqrt",
    "sam",
    "scale",
    "scale_by_adadelta",
    "scale_by_adafactor",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_asgd",
    "scale_by_belief",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_nadam",
    "scale_by_novograd",
    "scale_by_prodigy",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule_free",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "schedule_free_adamw",
    "sgd",
    "sgdr_schedule",
    "state_dict",
    "times",
    "trace",
    "warmup_cosine_decay_schedule",
    "warmup_stable_decay_schedule",
    "with_groups",
    "with_layer_decay",
    "yogi",
    "zero_nans",
]
