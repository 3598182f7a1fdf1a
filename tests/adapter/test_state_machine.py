"""Whatever is done to ours and to torch's optimizer, in any order, their weights stay equal."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from functorch_optim import optim

from ..support import LARGE, close, through_a_file

OPTIONS = {
    "AdamW": {"amsgrad": True},
    "Adam": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.3},
    "RMSprop": {"momentum": 0.5, "eps": 1e-3},
    "NAdam": {"weight_decay": 0.1},
    "Adamax": {},
    "Rprop": {},
}
PLACE = st.integers(0, 9)


class Side:
    """One optimizer, with what users do to it. `i` picks a parameter."""

    def __init__(self, library, name):
        self.library, self.name = library, name
        shapes = [(4, 4), LARGE, (6,)]
        params = [nn.Parameter(_wave(shape, i)) for i, shape in enumerate(shapes)]
        self.optimizer = getattr(library, name)(params, 0.01, **OPTIONS[name])

    @property
    def params(self):
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def pick(self, i):
        param = self.params[i % len(self.params)]
        return param, self.optimizer.state.get(param, {})

    def step(self, t, absent):
        for i, param in enumerate(self.params):
            grad = _wave(param.shape, t + i) + param.detach() / 4
            param.grad = None if i in absent or not param.requires_grad else grad
        self.optimizer.step()
        self.optimizer.zero_grad()

    def reshape(self, i, change, how):
        param, entry = self.pick(i)
        changed = {key: x if x.ndim == 0 else change(x) for key, x in entry.items()}
        if how == "new parameter":
            new = nn.Parameter(change(param.detach()), param.requires_grad)
            self.optimizer.state.pop(param, None)
            self.optimizer.state.update({new: changed} if changed else {})
            for group in self.optimizer.param_groups:
                group["params"] = [new if p is param else p for p in group["params"]]
            return
        param.data = change(param.data)
        for key, value in changed.items():
            if how == "data":
                entry[key].data = value
            else:
                entry[key] = value

    def reload(self, library):
        saved = through_a_file(self.optimizer.state_dict())
        groups = [{"params": group["params"]} for group in self.optimizer.param_groups]
        self.optimizer = getattr(library, self.name)(groups, 0.01, **OPTIONS[self.name])
        self.optimizer.load_state_dict(saved)


def _wave(shape, phase):
    return (torch.arange(torch.Size(shape).numel()).view(shape) * 0.7 + phase + 0.4).sin()


CHANGES = {
    "copy": torch.clone,
    "transpose": lambda x: x.t(),
    "prefix": lambda x: x[: max(2, len(x) - 1)],
    "prune": lambda x: x[torch.arange(0, len(x), 2)],
    "grow": lambda x: torch.cat([x, x[:1]]),
    "there and back": lambda x: x.to(torch.complex128).real.contiguous(),
}


class Twins(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(list(OPTIONS)))
    def build(self, name):
        self.sides, self.t = [Side(library, name) for library in (optim, torch.optim)], 0
        self.step(set())

    @rule(absent=st.sets(st.integers(0, 3), max_size=2))
    def step(self, absent):
        self.t += 1
        for side in self.sides:
            side.step(self.t, absent)

    @rule(
        i=PLACE,
        change=st.sampled_from(list(CHANGES)),
        how=st.sampled_from(["new parameter", "data", "entry"]),
    )
    def reshape(self, i, change, how):
        for side in self.sides:
            side.reshape(i, CHANGES[change], how)
        self.step(set())

    @rule(i=PLACE, how=st.sampled_from(["all", "pop", "clear", "halve"]))
    def reset(self, i, how):
        for side in self.sides:
            param, entry = side.pick(i)
            if how == "all":
                side.optimizer.state.clear()
            elif how == "pop":
                side.optimizer.state.pop(param, None)
            elif how == "clear":
                entry.clear()
            else:
                [x.mul_(0.5) for x in entry.values() if x.ndim]

    @rule(i=PLACE)
    def freeze_or_thaw(self, i):
        for side in self.sides:
            param, _ = side.pick(i)
            param.requires_grad_(not param.requires_grad)

    @rule(
        g=PLACE,
        write=st.sampled_from(
            [
                *[{"lr": lr} for lr in (0.02, 0.005)],
                *[{"weight_decay": decay} for decay in (0.0, 0.3)],
                *[{"decoupled_weight_decay": flag} for flag in (False, True)],
                *[{"maximize": flag} for flag in (False, True)],
            ]
        ),
    )
    def write_to_a_group(self, g, write):
        for side in self.sides:
            group = side.optimizer.param_groups[g % len(side.optimizer.param_groups)]
            if write.keys() <= group.keys() and (side.name, *write) != (
                "AdamW",
                "decoupled_weight_decay",
            ):
                group.update(write)

    @rule()
    def add_a_group(self):
        for side in self.sides:
            side.optimizer.add_param_group({"params": [nn.Parameter(_wave((3, 2), self.t))]})

    @rule(how=st.sampled_from(["own", "torch's", "through torch", "deepcopy"]))
    def reload(self, how):
        ours, theirs = self.sides
        if how == "deepcopy":
            ours.optimizer = copy.deepcopy(ours.optimizer)
        elif how == "torch's":
            ours.optimizer.load_state_dict(through_a_file(theirs.optimizer.state_dict()))
        else:
            if how == "through torch":
                ours.reload(torch.optim)
                self.step(set())
            ours.reload(optim)

    @invariant()
    def weights_are_equal(self):
        close(*[side.params for side in self.sides])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("examples", [1, pytest.param(15, marks=pytest.mark.slow)])
def test_ours_and_torchs_stay_equal(examples):
    own = settings(max_examples=examples * settings().max_examples, stateful_step_count=20)
    run_state_machine_as_test(Twins, settings=own)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_cast_in_mid_run_gives_torchs_weights(name):
    sides = [Side(library, name) for library in (optim, torch.optim)]
    for side in sides:
        side.step(0, set())
        for i in range(3):
            side.reshape(i, torch.Tensor.double, "data")
        side.step(1, set())
    close(*[side.params for side in sides], 1e-6)
