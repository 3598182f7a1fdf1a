"""JAX-style optimizers for PyTorch: pure, composable, compiled, and drop-in."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import pinned as _pinned
from . import projections as projections
from . import tree as tree
from ._adapter.checkpoint.report import LoadReport
from ._adapter.classes import optimizer_class
from ._adapter.optimizer import Optimizer
from ._checkpoint import public_names as _public_names
from ._checkpoint.functional import load_state_dict, state_dict
from ._checkpoint.migrations import modules as _former_modules
from ._checkpoint.migrations import pickles as _former_pickles
from ._derivatives.fitting.least_squares import least_squares
from ._derivatives.fitting.minimize import minimize
from ._derivatives.implicit.decorators import custom_fixed_point, custom_root
from ._derivatives.implicit.linear import solve_cg, solve_gmres, solve_neumann
from ._derivatives.loops.unroll import unroll
from ._engine.describe import describe
from ._engine.step import make_step
from ._plan.tree_rule import TreeRule
from ._rule.fields import Hyper, Range, Schedule, Traits
from ._rule.numerics import safe_sqrt
from ._rule.objective import Objective
from ._rule.promise import traceable
from ._rule.roles import Ascent, Comparison, Gate, Rounding
from ._rule.rule import Rule
from ._rule.scalars import Scalars
from ._rule.transformation import GradientTransformation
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
    piecewise_interpolate_schedule,
    sgdr_schedule,
)
from ._schedules.warmups import (
    inverse_sqrt_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from ._step.evaluation import eval_params
from ._step.state import metrics
from ._step.targets import incremental_update, periodic_update
from ._step.updates import apply_updates, detach, global_norm
from ._transforms.first_order.adabelief import adabelief, scale_by_belief
from ._transforms.first_order.adadelta import adadelta, scale_by_adadelta
from ._transforms.first_order.adafactor import adafactor, scale_by_adafactor
from ._transforms.first_order.adagrad import adagrad, scale_by_rss
from ._transforms.first_order.adam import adam, adamw, scale_by_adam
from ._transforms.first_order.adamax import adamax, scale_by_adamax
from ._transforms.first_order.adan import adan, scale_by_adan
from ._transforms.first_order.ademamix import ademamix, scale_by_ademamix
from ._transforms.first_order.adopt import adopt, scale_by_adopt
from ._transforms.first_order.asgd import asgd, scale_by_asgd
from ._transforms.first_order.lion import lion, scale_by_lion
from ._transforms.first_order.momentum import ema, sgd, trace
from ._transforms.first_order.nadam import nadam, scale_by_nadam
from ._transforms.first_order.novograd import novograd, scale_by_novograd
from ._transforms.first_order.optimistic import optimistic_adam, scale_by_optimistic_gradient
from ._transforms.first_order.prodigy import prodigy, scale_by_prodigy
from ._transforms.first_order.radam import radam, scale_by_radam
from ._transforms.first_order.rmsprop import rmsprop, scale_by_rms
from ._transforms.first_order.rprop import rprop, scale_by_rprop
from ._transforms.first_order.schedule_free import (
    scale_by_schedule_free,
    scale_by_schedule_free_sgd,
    schedule_free_adamw,
    schedule_free_sgd,
)
from ._transforms.first_order.sign import scale_by_sign, sign_sgd
from ._transforms.first_order.sparse_adam import scale_by_sparse_adam, sparse_adam
from ._transforms.first_order.trust_ratio import lamb, lars, scale_by_trust_ratio
from ._transforms.first_order.yogi import scale_by_yogi, yogi
from ._transforms.matrix.galore import galore, scale_by_galore
from ._transforms.matrix.muon import muon, muon_with_adamw, scale_by_muon
from ._transforms.matrix.normuon import normuon, normuon_with_adamw, scale_by_row_rms
from ._transforms.matrix.psgd import psgd_kron, scale_by_psgd_kron
from ._transforms.matrix.shampoo import scale_by_shampoo, shampoo
from ._transforms.matrix.soap import scale_by_soap, soap
from ._transforms.objective.backtracking import scale_by_backtracking_linesearch
from ._transforms.objective.lbfgs import lbfgs, scale_by_lbfgs
from ._transforms.objective.linesearch import value_and_grad_from_state
from ._transforms.objective.plateau import reduce_on_plateau
from ._transforms.objective.polyak import polyak_sgd, scale_by_polyak
from ._transforms.objective.privacy import differentially_private_aggregate, dpsgd
from ._transforms.objective.sam import asam, gsam, sam
from ._transforms.objective.sophia import scale_by_sophia, sophia
from ._transforms.objective.zoom import scale_by_zoom_linesearch
from ._transforms.stages.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
)
from ._transforms.stages.conditioning import centralize, zero_nans
from ._transforms.stages.constraints import keep_params_nonnegative, project
from ._transforms.stages.decay import add_decayed_weights
from ._transforms.stages.noise import add_noise
from ._transforms.stages.rounding import compensate_rounding, stochastic_rounding
from ._transforms.stages.scaling import scale, scale_by_learning_rate, scale_by_schedule
from ._transforms.stages.stateless import identity, set_to_zero, stateless, stateless_with_tree_map
from ._transforms.stages.tracking import track_norms
from ._transforms.stages.weights import average_weights, lookahead
from ._trees.hidden import fused_experts, hidden_matrices
from ._trees.selectors import Mask, Selector, glob, instance_of, min_ndim, min_size, regex
from ._updater.updater import Updater
from ._wrappers.chain import chain, named
from ._wrappers.comparison import cautious, compared
from ._wrappers.compression import compress_state
from ._wrappers.gates import apply_if_finite, gated, multi_steps
from ._wrappers.grafting import graft
from ._wrappers.groups import Group, times, with_groups
from ._wrappers.layer_decay import with_layer_decay
from ._wrappers.monitor import monitor
from ._wrappers.partition import freeze, masked, partition
from ._wrappers.spikes import skip_spikes

__all__ = [
    "Ascent",
    "Comparison",
    "Gate",
    "GradientTransformation",
    "Group",
    "Hyper",
    "LoadReport",
    "Mask",
    "Objective",
    "Optimizer",
    "Range",
    "Rounding",
    "Rule",
    "Scalars",
    "Schedule",
    "Selector",
    "Traits",
    "TreeRule",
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
    "adopt",
    "apply_if_finite",
    "apply_updates",
    "asam",
    "asgd",
    "average_weights",
    "cautious",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "compared",
    "compensate_rounding",
    "compress_state",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "custom_fixed_point",
    "custom_root",
    "describe",
    "detach",
    "differentially_private_aggregate",
    "dpsgd",
    "ema",
    "eval_params",
    "exponential_decay",
    "freeze",
    "fused_experts",
    "galore",
    "gated",
    "glob",
    "global_norm",
    "graft",
    "gsam",
    "hidden_matrices",
    "identity",
    "incremental_update",
    "instance_of",
    "inverse_sqrt_schedule",
    "join_schedules",
    "keep_params_nonnegative",
    "lamb",
    "lars",
    "lbfgs",
    "least_squares",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_state_dict",
    "lookahead",
    "make_step",
    "masked",
    "metrics",
    "min_ndim",
    "min_size",
    "minimize",
    "monitor",
    "multi_steps",
    "muon",
    "muon_with_adamw",
    "nadam",
    "named",
    "normuon",
    "normuon_with_adamw",
    "novograd",
    "optimistic_adam",
    "optimizer_class",
    "partition",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "prodigy",
    "project",
    "psgd_kron",
    "radam",
    "reduce_on_plateau",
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
    "scale_by_adopt",
    "scale_by_asgd",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_galore",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_nadam",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_polyak",
    "scale_by_prodigy",
    "scale_by_psgd_kron",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_row_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_schedule_free",
    "scale_by_schedule_free_sgd",
    "scale_by_shampoo",
    "scale_by_sign",
    "scale_by_soap",
    "scale_by_sophia",
    "scale_by_sparse_adam",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "shampoo",
    "sign_sgd",
    "skip_spikes",
    "soap",
    "solve_cg",
    "solve_gmres",
    "solve_neumann",
    "sophia",
    "sparse_adam",
    "state_dict",
    "stateless",
    "stateless_with_tree_map",
    "stochastic_rounding",
    "times",
    "trace",
    "traceable",
    "track_norms",
    "unroll",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "with_groups",
    "with_layer_decay",
    "yogi",
    "zero_nans",
]

if _TYPE_CHECKING:
    from . import optim as optim
else:
    # `optim` waits for its first use. Its classes have torch's names, and a tool that finds a class
    # by its name among the subclasses of torch's, as LightningCLI does, would find two.
    def __getattr__(name: str) -> object:
        if name != "optim":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _import_module(f"{__name__}.optim")

    def __dir__() -> list[str]:
        return sorted({*globals(), "optim"})


_public_names.publish(globals())
_public_names.publish(vars(_pinned))
_former_modules.find_former_modules()
_former_pickles.complete_when_unpickled(globals())
