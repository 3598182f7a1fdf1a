"""The names in pickles and checkpoints, which must outlive every move of the code.

A pickled function or instance names a public path. A class that is pickled by itself names the
module that defines it, so a module that moves must leave its old name here.
"""

import copyreg
import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

_PACKAGE = "functorch_optim"
# For each module of the first release, the public names that it held.
_PUBLIC = {
    "_core.chain": "chain named",
    "_core.checkpoint": "load_state_dict state_dict",
    "_core.evaluation": "eval_params",
    "_core.fields": "Range",
    "_core.formula": "Scalars",
    "_core.numerics": "safe_sqrt",
    "_core.selectors": "Selector glob instance_of min_ndim regex",
    "_core.state": "metrics",
    "_core.transformation": "GradientTransformation Rule",
    "_core.trees": "apply_updates detach global_norm",
    "_grouping.description": "describe",
    "_grouping.groups": "Group times with_groups",
    "_grouping.layer_decay": "with_layer_decay",
    "_grouping.parts": "freeze masked partition",
    "_optimizers.from_optax": "adabelief adan ademamix lamb lars lion novograd prodigy "
    "schedule_free_adamw yogi",
    "_optimizers.torch_adams": "adam adamax adamw nadam radam",
    "_optimizers.torch_others": "adadelta adafactor adagrad asgd muon rmsprop rprop sgd",
    "_transforms.adam_successors": "scale_by_adan scale_by_ademamix scale_by_belief scale_by_yogi",
    "_transforms.adam_variants": "scale_by_adamax scale_by_nadam scale_by_radam",
    "_transforms.gates": "apply_if_finite multi_steps",
    "_transforms.layerwise": "scale_by_novograd scale_by_trust_ratio",
    "_transforms.rms": "scale_by_adadelta scale_by_rms scale_by_rss",
    "_transforms.signs": "scale_by_lion scale_by_rprop",
    "_transforms.weights": "compensate_rounding",
}
# The private classes in its pickles, and what stands for each now.
_PRIVATE = {
    "_adapter.passes.Passes": "_adapter.second_pass.Passes",
    "_adapter.runner.Runner": "_adapter.state.AdapterState",
    "_core.plain.Plain": "_rule.plain.PlainFunctions",
    "_core.selectors._Both": "_trees.selectors._Both",
    "_core.selectors._Either": "_trees.selectors._Either",
    "_core.selectors._Not": "_trees.selectors._Not",
    "_grouping.description.Description": "_plan.description.Description",
    "_grouping.description.Row": "_plan.description.Row",
    "_updater.late_binding.EarlyBound": "_compat.late_binding.EarlyBound",
}
# The stages that a ready-made chain may hold disabled. Format 1 does not say whether they were.
SWITCHED_STAGES = ("negate_if", "add_decayed_weights", "trace")


def publish(namespace: Mapping[str, Any]) -> None:
    """Make pickle name a public module's functions, and instances of its classes, by that module.

    A class keeps its `__module__`, because `inspect.getsource` looks for it there.
    """
    for value in map(namespace.get, namespace["__all__"]):
        if inspect.isfunction(value):
            value.__module__ = namespace["__name__"]
        elif isinstance(value, type):
            copyreg.pickle(value, functools.partial(_reduced, namespace["__name__"]))


def _reduced(module: str, instance: Any) -> Any:
    """The usual recipe for an instance, with a public name in the place of its class."""
    _, (cls, *arguments), *rest = instance.__reduce_ex__(2)
    return _new, (module, cls.__name__, *arguments), *rest


def _new(module: str, name: str, *arguments: Any) -> Any:
    cls = getattr(importlib.import_module(module), name)
    return cls.__new__(cls, *arguments)


_new.__module__ = f"{_PACKAGE}.pinned"


def keep_old_paths() -> None:
    """Call this once the package has all its public names."""
    for module, names in _PUBLIC.items():
        for name in names.split():
            setattr(_old_module(module), name, getattr(sys.modules[_PACKAGE], name))
    for old, new in _PRIVATE.items():
        (old_module, _, old_name), (module, _, name) = old.rpartition("."), new.rpartition(".")
        found = getattr(importlib.import_module(f"{_PACKAGE}.{module}"), name)
        setattr(_old_module(old_module), old_name, found)


def _old_module(path: str) -> types.ModuleType:
    for name in (f"{_PACKAGE}.{path.partition('.')[0]}", f"{_PACKAGE}.{path}"):
        module = sys.modules.setdefault(name, types.ModuleType(name))
    return module


def old_signatures(chain: str) -> list[str]:
    """How the first release named the stages of a chain that holds `fo.adan`.

    Its decay was a stage of its own, which was left out if it was 0 and the chain had another.
    """
    step = r"(?<![^ ])(\w*)proximal_descent([^>]*?)(?= >|$)"
    rate = r"\1scale_by_learning_rate\2"
    return [re.sub(step, old, chain) for old in (rf"\1add_decayed_weights\2 > {rate}", rate)]
