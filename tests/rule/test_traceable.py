"""Without `fo.traceable`, a rule or a schedule means what its Python does. With it, it is fused."""

import dataclasses
import enum
import functools
import gc
import itertools
import random
import threading
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim._rule.promise import missing_promise
from functorch_optim._schedules.base import BuiltinSchedule
from functorch_optim.testing import check_transformation

from ..catalogue import EVERYTHING, rules_of, runnable
from ..support import EAGER_FORMS, IN_PLACE_FORMS, LARGE, Run, close, random_params, same, trained

either_way = pytest.mark.parametrize(
    "declare", [fo.traceable, lambda code: code], ids=["declared", "undeclared"]
)


def ones(params, t):
    return {name: torch.ones_like(w) for name, w in params.items()}


def update_of(rule, shape=(3,), form="adapter"):
    """What a new optimizer makes of a gradient of ones."""
    return trained(form, rule, {"w": torch.zeros(shape)}, 1, ones)["w"]


def way_of(rule):
    return fo.describe(rule, torch.ones(2, 3)).ways[0].partition(": ")[2]


def test_every_built_in_rule_and_schedule_makes_the_promise():
    rules = {type(rule) for name in EVERYTHING for rule in rules_of(runnable(name))}
    public = [value for value in vars(fo).values() if isinstance(value, type)]
    schedules = [cls for cls in public if issubclass(cls, BuiltinSchedule)]
    assert len(rules) > 40 and len(schedules) > 10
    for cls in [*rules, *schedules]:
        assert missing_promise(object.__new__(cls)) is None, cls


class Mode(enum.Enum):
    ON = 1.0


def _reading(kind):
    """A function without arguments that gives 1, and one that makes it give 0."""

    class Defaults:
        gain = 1.0

    class Config(Defaults):
        pass

    def reloaded():
        return 1.0

    def edited():
        return 0.0

    partial = functools.partial(lambda gain: gain, gain=1.0)
    Mode.ON.gain = 1.0
    return {
        "inherited": (lambda: Config.gain, lambda: setattr(Config, "gain", 0.0)),
        "enum": (lambda: Mode.ON.gain, lambda: setattr(Mode.ON, "gain", 0.0)),
        "partial": (partial, lambda: partial.keywords.update(gain=0.0)),
        "reloaded": (reloaded, lambda: setattr(reloaded, "__code__", edited.__code__)),
    }[kind]


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("reader", ["rule", "schedule", "joined schedule", "option"])
@pytest.mark.parametrize("kind", ["inherited", "enum", "partial", "reloaded"])
def test_code_without_the_promise_sees_whatever_it_reads(form, reader, kind):
    gain, switch_off = _reading(kind)

    class gained(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return -grad * gain(), {}

    @fo.traceable
    @dataclasses.dataclass(frozen=True)
    class with_an_option(fo.Rule):
        function: object

        def update_leaf(self, grad, state, param, s):
            return -grad * self.function(), {}

    tx = {
        "rule": gained(),
        "schedule": fo.sgd(lambda count: gain()),
        "joined schedule": fo.sgd(fo.join_schedules([lambda count: gain()], [])),
        "option": with_an_option(gain),
    }[reader]
    run = Run(form, tx, {"w": torch.zeros(1)}).step(ones, 15)
    switch_off()
    assert run.step(ones, 2).params["w"] == -15


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("first", [(), (fo.sam(),)], ids=["alone", "sam"])
def test_a_schedule_without_the_promise_is_called_once_a_step(form, first):
    rates = itertools.count(1)
    sgd = fo.sgd(lambda count: float(next(rates)))
    tx = fo.chain(*first, fo.with_groups(sgd, {"b": fo.Group(fo.glob("b"), lr=fo.times(2))}))
    fo.describe(tx, params := {"a": torch.zeros(1), "b": torch.zeros(1)})
    assert trained(form, tx, params, 3, ones) == {"a": -6, "b": -12}


def test_a_schedule_is_called_once_for_all_parts_of_a_step_in_backward():
    rates = itertools.count(1)
    params = [nn.Parameter(torch.zeros(LARGE)) for _ in range(3)]
    optimizer = fo.Optimizer(params, fo.sgd(lambda _: float(next(rates))), step_in_backward=True)
    for _ in range(3):
        sum(w.sum() for w in params).backward()
        optimizer.step()
    assert [w.unique().item() for w in params] == [-6] * 3


def test_a_group_shows_the_next_rate_of_a_declared_schedule_and_the_last_of_another():
    def shown(schedule):
        run = Run("adapter", fo.sgd(schedule), {"w": torch.zeros(1)})
        rates = [run.optimizer.param_groups[0]["lr"]]
        for _ in range(2):
            run = run.step(ones).resumed()
            rates.append(run.optimizer.param_groups[0]["lr"])
        run.optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(ValueError, match="two schedules"):
            run.step(ones)
        return torch.tensor(rates)

    same(shown(fo.traceable(lambda count: 1 + count)), torch.tensor([1.0, 2, 3]))
    same(shown(lambda count: 1 + count), torch.tensor([torch.nan, 1, 2]))


def test_describe_names_the_line_that_would_make_a_stage_fast():
    class halved(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad / 2, {}

    def harmonic(count):
        return 1 / (1 + count)

    tx = fo.chain(halved(), fo.sgd(harmonic))
    shown = str(fo.describe(tx, torch.ones(2)))
    assert "halved: uncompiled (needs @fo.traceable on the class halved)" in shown
    assert "runs as Python (needs @fo.traceable on the function harmonic)" in shown
    assert (fo.traceable(halved), fo.traceable(harmonic)) == (halved, harmonic)
    assert "traceable" not in str(fo.describe(tx, torch.ones(2)))


def test_a_subclass_inherits_the_promise_only_if_it_overrides_no_code():
    @fo.traceable
    @dataclasses.dataclass(frozen=True)
    class base(fo.Rule):
        size: fo.Hyper = 1.0

        def update_leaf(self, grad, state, param, s):
            return self.helper(grad) * s.size, {}

        def helper(self, grad):
            return grad

    @dataclasses.dataclass(frozen=True)
    class with_a_default(base):
        size: fo.Hyper = 2.0
        role = "optimizer"

    class Mixin:
        def helper(self, grad):
            return -grad

    assert way_of(with_a_default()) == "fused (is elementwise)"
    for bases, namespace in [
        ((base,), {"scalars": lambda self, s: {}}),
        ((base,), {"helper": Mixin.helper}),
        ((Mixin, base), {}),
        ((fo.scale_by_adam,), {"update_leaf": base.update_leaf}),
    ]:
        cls = type("own", bases, namespace)
        assert way_of(cls()) == "uncompiled (needs @fo.traceable on the class own)"


def test_a_wrapper_does_not_inherit_a_functions_promise_but_a_partial_does():
    declared = fo.traceable(lambda count, scale=1: scale / (1 + count))
    assert missing_promise(functools.partial(declared, scale=2)) is None
    assert missing_promise(functools.wraps(declared)(lambda count: declared(count)))


@pytest.mark.parametrize("code", [fo.scale_by_lbfgs, fo.scale_by_adam(), torch.tanh, int])
def test_only_a_rules_class_or_a_schedule_can_be_declared(code):
    with pytest.raises(TypeError, match=r"takes a subclass of fo\.Rule"):
        fo.traceable(code)


@either_way
@pytest.mark.parametrize("form", IN_PLACE_FORMS)
@pytest.mark.parametrize("shape", [(3,), LARGE])
def test_a_rule_may_return_its_update_in_a_wider_dtype(declare, form, shape):
    @declare
    class doubled(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return 2 * grad.double(), {}

    assert update_of(fo.chain(doubled(), fo.sgd(1.0)), shape, form).unique() == -2


@either_way
def test_a_fallback_for_some_shapes_is_not_taken_for_all(declare):
    @declare
    class centered(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            try:
                return grad - grad.mean((2, 3), keepdim=True), {}
            except IndexError:
                return grad, {}

    assert update_of(centered(), (2, 2, 3, 3)).unique() == 0
    assert update_of(centered(), (2, 2)).unique() == 1


def test_options_that_compare_equal_do_not_share_a_graph():
    @fo.traceable
    class Times(NamedTuple):
        k: float

        def __call__(self, x):
            return x * self.k

    @fo.traceable
    class Plus(NamedTuple):
        k: float

        def __call__(self, x):
            return x + self.k

    @fo.traceable
    @dataclasses.dataclass(frozen=True)
    class apply(fo.Rule):
        operations: tuple

        def update_leaf(self, grad, state, param, s):
            return 1 / self.operations[0](grad), {}

    rules = [apply((each,)) for each in (Times(1.0), Plus(1.0), Times(0.0), Times(-0.0))]
    assert {way_of(rule) for rule in rules} == {"fused (is elementwise)"}
    assert [update_of(rule)[0] for rule in rules] == [1, 0.5, torch.inf, -torch.inf]


@either_way
@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_rule_may_be_a_dataclass_with_slots(declare, form):
    @declare
    @dataclasses.dataclass(frozen=True, slots=True)
    class signed(fo.Rule):
        negates: bool
        size: fo.Hyper = 2.0

        def update_leaf(self, grad, state, param, s):
            return s.size * (-grad if self.negates else grad), {}

    assert [update_of(signed(negates), form=form)[0] for negates in (True, False)] == [-2, 2]


@either_way
@pytest.mark.parametrize("keep", [lambda: torch.ones(()), lambda: [1.0]], ids=["tensor", "list"])
def test_an_option_that_is_changed_in_place_takes_effect(declare, keep):
    @declare
    @dataclasses.dataclass(frozen=True)
    class pruned(fo.Rule):
        keep: object

        def update_leaf(self, grad, state, param, s):
            return grad * (self.keep[0] if isinstance(self.keep, list) else self.keep), {}

    run = Run("adapter", pruned(keep := keep()), {"w": torch.zeros(1)}).step(ones)
    keep[0 if isinstance(keep, list) else ()] = 0.0
    assert run.step(ones).params["w"] == 1


@either_way
@pytest.mark.parametrize("as_option", [True, False])
def test_a_tensor_that_a_rule_holds_is_freed_with_its_optimizer(declare, as_option):
    def step_with(keep):
        in_closure = None if as_option else keep

        @declare
        @dataclasses.dataclass(frozen=True)
        class pruned(fo.Rule):
            option: object

            def update_leaf(self, grad, state, param, s):
                return grad * (self.option if as_option else in_closure), {}

        update_of(fo.chain(pruned(keep if as_option else None), fo.sgd(1.0)))
        # A class lives as long as its module, and must not keep its instances' options.
        return weakref.ref(keep), as_option and pruned

    alive, _ = step_with(torch.ones(3))
    gc.collect()
    assert alive() is None


def test_a_trace_does_not_rewind_the_draws_of_another_thread():
    draws = []

    def draw_in_another_thread():
        thread = threading.Thread(target=lambda: draws.append(torch.randint(2**62, ()).item()))
        thread.start()
        thread.join()

    @fo.traceable
    class smooth(fo.Rule):
        def init_leaf(self, param):
            draw_in_another_thread()
            return {"m": torch.zeros_like(param)}

        def update_leaf(self, grad, state, param, s):
            draw_in_another_thread()
            return grad.tanh(), {"m": grad}

    update_of(fo.compress_state(smooth(), torch.bfloat16))
    assert len(set(draws)) == len(draws) > 3


def test_asking_a_hook_about_its_state_uses_up_no_random_number():
    class noisy(fo.Rule):
        def init_leaf(self, param):
            if param.sum() == 0:  # This makes the plan fall back from a meta tensor.
                return {}
            return {"m": torch.randn(param.shape), "n": torch.empty_like(param).normal_()}

    torch.manual_seed(0)
    state = fo.compress_state(noisy(), torch.bfloat16).init(torch.ones(3))
    torch.manual_seed(0)
    close(state["m"][""].float(), torch.randn(3), 1e-2)


@pytest.mark.parametrize("form", ["step", "adapter"])
def test_a_wrong_state_from_a_hook_without_a_graph_changes_nothing(form):
    class wrong_for_the_last(fo.Rule):
        def init_leaf(self, param):
            return {"m": torch.zeros_like(param)}

        def update_leaf(self, grad, state, param, s):
            return grad, {"m": grad.t()}

    params = random_params({"a": (2, 2), "b": (3,), "c": (2, 3)})
    run = Run(form, fo.chain(fo.masked(wrong_for_the_last(), ~fo.glob("b")), fo.adam()), params)
    with pytest.raises(ValueError, match="did not create in that shape"):
        run.step()
    same(run.params, params)


@pytest.mark.parametrize("hook", ["update_leaf", "whole leaf", "scalars"])
def test_check_transformation_finds_a_hook_that_breaks_the_promise(hook):
    @fo.traceable
    class jittered(fo.Rule):
        elementwise = hook != "whole leaf"

        def scalars(self, s):
            return {"gain": torch.tensor(random.random() if hook == "scalars" else 1.0)}

        def update_leaf(self, grad, state, param, s):
            return grad * s.gain * (1.0 if hook == "scalars" else random.random()), {}

    with pytest.raises(AssertionError, match=r"jittered is declared with fo\.traceable, but"):
        check_transformation(jittered())


def test_check_transformation_finds_a_setting_that_has_changed_since_the_trace():
    settings = {"gain": 1.0}

    @fo.traceable
    class gained(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * settings["gain"], {}

    check_transformation(gained(), steps=2)
    settings["gain"] = 2.0
    with pytest.raises(AssertionError, match=r"gained is declared with fo\.traceable, but"):
        check_transformation(gained(), steps=2)


def test_check_transformation_finds_a_schedule_that_breaks_the_promise():
    rates = itertools.count(1)
    with pytest.raises(AssertionError, match=r"schedule of lr is declared with fo\.traceable"):
        check_transformation(fo.sgd(fo.traceable(lambda count: 1 / next(rates))))
