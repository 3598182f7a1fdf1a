"""Each built-in rule could have been written outside the library, from public names."""

import dataclasses
import inspect
import pathlib
import re

import pytest

import functorch_optim as fo
from functorch_optim._plan.builder import PlanBuilder

from ..catalogue import NAMES, covering, rules_of, runnable
from ..support import Run, close, random_params, sometimes_absent

PARAMS = random_params({"0.weight": (5, 3), "0.bias": (5,), "1.weight": (2, 70)})
RULES = {type(rule) for name in NAMES for rule in rules_of(runnable(name))}
PRIVATE = {name for name in dir(fo.Rule) if re.match("_[a-z]", name)}
HINTS = {"_sign", "_measures_norm", "_factor"}


def _from_outside(rule):
    """The same rule as a user's class, with none of the private names overridden."""
    hints = {name: getattr(fo.Rule, name) for name in HINTS}
    cls = type(type(rule).__name__, (type(rule),), {"__module__": __name__, **hints})
    return cls(**{f.name: getattr(rule, f.name) for f in dataclasses.fields(rule)})


@pytest.fixture
def as_outsiders(monkeypatch):
    """Call it to make every later plan hold users' rules in place of the built-in ones."""
    stage = PlanBuilder._stage

    def outsiders_stage(builder, rule, within):
        built_in = type(rule) in RULES and dataclasses.is_dataclass(rule) and rule._is_builtin
        return stage(builder, _from_outside(rule) if built_in else rule, within)

    return lambda: monkeypatch.setattr(PlanBuilder, "_stage", outsiders_stage)


def test_a_built_in_overrides_no_private_name_but_the_hints():
    assert len(RULES) > 40
    bookkeeping = {"_fields", "_is_builtin"}  # set for every subclass, a user's too
    for cls in RULES:
        for base in cls.__mro__[: cls.__mro__.index(fo.Rule)]:
            assert PRIVATE & vars(base).keys() <= HINTS | bookkeeping, base


def test_the_core_reads_no_private_name_that_only_a_built_in_has():
    own = {name for cls in RULES for name in dir(cls) if re.match("_[a-z]", name)} - PRIVATE
    assert "_stretched" in own
    for path in pathlib.Path(inspect.getfile(fo)).parent.rglob("*.py"):
        if path.parent.name != "_transforms":
            assert not own & set(re.findall(r"\.(_\w+)", path.read_text("utf-8"))), path


@pytest.mark.parametrize("name", covering())
def test_from_outside_it_takes_the_same_way_to_the_same_result(name, as_outsiders):
    def outcome():
        tx = fo.chain(fo.named("first", fo.clip_by_global_norm(2.0)), runnable(name))
        runs = [Run(form, tx, PARAMS).step(sometimes_absent, 5) for form in ("pure", "step")]
        fused = [line for line in fo.describe(tx, PARAMS).ways if "fused" in line]
        return fused, [(run.params, run.state) for run in runs]

    fused, results = outcome()
    as_outsiders()
    assert not any(rule._is_builtin for rule in rules_of(runnable(name)))
    fused_from_outside, results_from_outside = outcome()
    close(results_from_outside, results)
    assert fused_from_outside == fused
