"""Every public transformation, found by looking, so that a new one cannot skip the contract."""

import inspect

import optree
import torch

import functorch_optim as fo
from functorch_optim._plan.builder import stages_without_leaves


@fo.traceable
class two_steps_in_three(fo.Gate):
    tree_scalars = {"gate_calls": 0}

    def scalars(self, s):
        return {"gate_calls": s.gate_calls + 1, "open": s.gate_calls % 3 != 1}


@fo.traceable
class halfway_back(fo.Comparison):
    def update_leaf(self, grad, state, param, s):
        return (grad + state["incoming"]) / 2, {}


def halved(x, _=None):
    return optree.tree_map(lambda leaf: leaf / 2, x)


RATE = fo.linear_schedule(0.02, 0.01, 8)
# A value for each argument that has no default. A new name fails here until it gets one.
_REQUIRED = {
    "lr": RATE,
    "tx": fo.adam(RATE),
    "direction": fo.sgd(1.0, momentum=0.5),
    "magnitude": fo.adam(RATE),
    "name": "inner",
    "dtype": torch.int8,
    "label": "grad",
    "max_norm": 1.0,
    "max_delta": 0.5,
    "threshold": 0.5,
    "clipping": 0.1,
    "step_size": 0.5,
    "momentum": 0.9,
    "decay": 0.9,
    "eta": 0.01,
    "gamma": 0.55,
    "every_k": 2,
    "gate": two_steps_in_three(),
    "rule": halfway_back(),
    "selector": fo.glob("*bias", optional=True),
    "groups": {"matrices": fo.Group(fo.min_ndim(2), lr=fo.times(2), betas=(0.5, 0.9))},
    "parts": {"matrices": (fo.min_ndim(2), fo.adam(RATE)), "rest": (None, fo.sgd(RATE))},
    "mask": fo.min_ndim(2),
    "embeddings": fo.glob("*embed*", optional=True),
    "blocks": r"(\d+)",
    "step_size_fn": RATE,
    "f": halved,
    "projection": fo.projections.projection_l2_ball,
    "max_linesearch_steps": 8,
    "max_backtracking_steps": 8,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.5,
}
# Values that switch on what the defaults leave off.
_OPTIONAL = {"lr": RATE, "weight_decay": 0.1, "momentum": 0.9, "sync_period": 3}
_OPTIONAL |= {"precondition_frequency": 2, "update_proj_gap": 2, "rank": 2, "head": False}
_OPTIONAL |= {"embeddings": False, "partial_derivative": True}
# Among equal eigenvalues a last digit picks the basis. Axes this short have none in these tests.
_OPTIONAL |= {"max_precond_dim": 3}


def _builds_a_transformation(value):
    if inspect.isclass(value):
        base = value.__name__[0].isupper()
        return issubclass(value, fo.GradientTransformation) and not base
    returns = inspect.isfunction(value) and inspect.signature(value).return_annotation
    return returns is fo.GradientTransformation


def build(name, **overrides):
    arguments = {"tx": fo.scale_by_adam()} if name in ("masked", "cautious", "compared") else {}
    if name in ("dpsgd", "differentially_private_aggregate"):
        arguments["seed"] = 3  # Otherwise no two runs would agree.
    for key, parameter in inspect.signature(getattr(fo, name)).parameters.items():
        if parameter.default is not parameter.empty:
            arguments.update({key: _OPTIONAL[key]} if key in _OPTIONAL else {})
        elif parameter.kind != parameter.VAR_POSITIONAL:
            arguments.setdefault(key, _REQUIRED[key])
    return getattr(fo, name)(**{**arguments, **overrides})


def rules_of(tx):
    return [s.rule for s in stages_without_leaves(tx) if not s.disabled and s.plain is None]


def takes_whole_trees(name):
    return any(stage.plain is not None for stage in stages_without_leaves(build(name)))


def _needs_more_than_gradients(name):
    return any(s.needs or s.rule.needs_value for s in stages_without_leaves(build(name)))


EVERYTHING = [name for name in fo.__all__ if _builds_a_transformation(getattr(fo, name))]
# Those that read the loss or take examples have their own tests, beside the contract.
NAMES = [name for name in EVERYTHING if not _needs_more_than_gradients(name)]
_FUNCTIONS = [getattr(fo, name) for name in NAMES if inspect.isfunction(getattr(fo, name))]
OPTIMIZERS = [f.__name__ for f in _FUNCTIONS if "lr" in inspect.signature(f).parameters]
NAMESAKES = [name for name in fo.optim.__all__ if "8bit" not in name]  # torch has these too.


def runnable(name, **overrides):
    """The transformation in a chain that descends, under a schedule, on leaves of any rank."""
    tx = build(name, **overrides)
    roles = [stage.rule.role for stage in stages_without_leaves(tx) if not stage.disabled]
    if "rate" not in roles:
        rate = fo.scale_by_learning_rate(RATE)
        tx = (
            fo.chain(rate, tx)
            if {"weights", "constraint", "rounding"} & set(roles)
            else fo.chain(tx, rate)
        )
    if name.endswith(("muon", "row_rms")):
        tx = fo.partition({"muon": (fo.min_ndim(2), tx), "rest": (None, fo.sgd(RATE))})
    return tx


def decomposes(name):
    return any(rule.branch_scalars for rule in rules_of(runnable(name)))


def in_six_bytes(tx, dtype=torch.int8):
    return fo.chain(fo.compress_state(tx, dtype), fo.stochastic_rounding())


def covering():
    """Names whose chains hold every rule between them. Compiling the rest would repeat kernels."""
    seen, chosen = set(), []
    for name in [*OPTIMIZERS, *NAMES]:
        rules = {type(rule) for rule in rules_of(runnable(name))}
        if not rules <= seen:
            seen |= rules
            chosen.append(name)
    return chosen
