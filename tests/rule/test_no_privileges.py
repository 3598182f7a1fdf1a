"""A copy of a built-in rule, defined outside the package, runs as the original does."""

import dataclasses
import functools
import inspect
import pathlib
import re
import sys
import types

import pytest
import torch

import functorch_optim as fo
from functorch_optim._plan.builder import PlanBuilder

from ..catalogue import EVERYTHING, covering, rules_of, runnable
from ..support import LARGE, Operations, Run, random_params, same, sometimes_absent, wavy

PACKAGE = pathlib.Path(inspect.getfile(fo)).parent
SHAPES = {"0.weight": LARGE, "1.weight": (2, 70), **{f"{i}.bias": (5,) for i in range(9)}}
RULES = {type(rule) for name in EVERYTHING for rule in rules_of(runnable(name))}
RULES = {cls for cls in RULES if cls.__module__.startswith("functorch_optim")}
PRIVATE = {name for name in dir(fo.Rule) if re.match("_[a-z]", name)} | {"_is_traceable"}


@functools.cache
def _copied(name):
    """The module's source, run once more under a name outside the package."""
    module = types.ModuleType(f"copy_of_{name.rpartition('.')[2]}")
    module.__package__ = sys.modules[name].__package__
    sys.modules[module.__name__] = module
    exec(inspect.getsource(sys.modules[name]), vars(module))
    return module


def _from_outside(rule):
    cls = getattr(_copied(type(rule).__module__), type(rule).__name__)
    return cls(**{field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)})


@pytest.fixture
def as_outsiders(monkeypatch):
    """Call it to make every later plan hold copies in the place of the built-in rules."""
    stage = PlanBuilder._stage

    def outsiders_stage(builder, rule, within):
        return stage(builder, _from_outside(rule) if type(rule) in RULES else rule, within)

    return lambda: monkeypatch.setattr(PlanBuilder, "_stage", outsiders_stage)


def test_a_built_in_overrides_no_private_name_but_the_hint_for_the_order_checks():
    assert len(RULES) > 40
    for cls in RULES:
        for base in cls.__mro__[: cls.__mro__.index(fo.Rule)]:
            assert PRIVATE & vars(base).keys() <= {
                "_sign",
                "_fields",
                "_is_builtin",
                "_formulas",
                "_is_traceable",
            }, base


def test_the_core_reads_no_private_name_that_only_a_built_in_has():
    own = {name for cls in RULES for name in dir(cls) if re.match("_[a-z]", name)} - PRIVATE
    assert "_stretched" in own
    for path in PACKAGE.rglob("*.py"):
        if "_transforms" not in path.parts:
            assert not own & set(re.findall(r"(?<!self)\.(_\w+)", path.read_text("utf-8"))), path


def test_the_engine_never_asks_where_a_rule_comes_from():
    for path in (PACKAGE / "_engine").rglob("*.py"):
        assert not re.search("_is_builtin|__module__|__name__", path.read_text("utf-8")), path


def _operations(tx, device):
    """Those of a steady step. Meta tensors take a GPU's branches."""
    params = {name: w.to(device) for name, w in random_params(SHAPES, torch.float32).items()}
    grads = wavy(params, 0)
    run = Run("step", tx, params).step(lambda w, t: grads, 2)
    with Operations() as seen:
        run.step(lambda w, t: grads)
    return seen.names


@pytest.mark.parametrize("name", covering())
@pytest.mark.sampled(6)
def test_a_copy_takes_the_same_paths_with_the_same_operations(name, as_outsiders):
    def outcome():
        tx = fo.chain(fo.named("first", fo.clip_by_global_norm(2.0)), runnable(name))
        params = random_params(SHAPES)
        paths = [str(fo.describe(tx, params, full=True, compile=c)) for c in (False, True)]
        runs = [Run(form, tx, params).step(sometimes_absent, 3) for form in ("pure", "step")]
        return (paths, _operations(tx, "meta")), [(run.params, run.state) for run in runs]

    ways, results = outcome()
    as_outsiders()
    assert not RULES & set(map(type, rules_of(runnable(name))))
    ways_from_outside, results_from_outside = outcome()
    assert ways_from_outside == ways
    same(results_from_outside, results)
