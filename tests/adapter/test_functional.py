"""`optimizer.functional()`: a step of the copy is the optimizer's own next step."""

import copy
import pickle

import optree
import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim import optim

from ..catalogue import covering, runnable
from ..support import (
    Run,
    batch,
    close,
    loss_of,
    network,
    random_params,
    same,
    snapshot,
    train,
    wavy,
)


def _ahead(model, tx, params, state, start, steps=3):
    for t in range(start, start + steps):

        def loss(w, t=t):
            return loss_of(lambda x: torch.func.functional_call(model, w, x), batch(t))

        updates, state = tx.update(torch.func.grad(loss)(params), state, params, value_fn=loss)
        params = fo.apply_updates(params, updates)
    return params


def _check(model, optimizer, start):
    before, (tx, params, state) = snapshot(model, optimizer), optimizer.functional()
    ahead = _ahead(model, tx, params, state, start)
    same(snapshot(model, optimizer), before)
    train(model, optimizer, start=start)
    close(ahead, {name: model.get_parameter(name).detach() for name in ahead})
    same(_ahead(model, tx, params, state, start), ahead)  # The live steps have not reached it.


@pytest.mark.parametrize("name", covering())
@pytest.mark.sampled(3)
def test_the_copy_goes_on_as_the_optimizer_does(name):
    params = random_params({"1.weight": (3, 2), "0.bias": (3,), "0.weight": (2, 3)})
    run = Run("adapter", runnable(name), params).step(times=3)
    copied = Run("pure", runnable(name), params)
    (copied.tx, copied.params, copied.state), copied.t = run.optimizer.functional(), 3
    close(copied.step(wavy, 2).params, run.step(wavy, 2).params)


def _with_groups(model):
    first, *others = model.parameters()
    groups = [
        {"params": others[::-1], "weight_decay": 0.5},
        {"params": [first], "betas": (0.5, 0.6)},
    ]
    return fo.Optimizer(groups, fo.adamw(0.1, mask=~fo.glob("*bias")), module=model)


def _with_a_frozen_layer(model):
    model[0].weight.requires_grad_(False)
    return fo.Optimizer(model, fo.adamw(0.1, weight_decay=0.5))


OPTIMIZERS = {
    "groups": _with_groups,
    "frozen": _with_a_frozen_layer,
    "a part": lambda m: fo.Optimizer(
        m[2].parameters(), fo.adamw(0.1, mask=fo.glob("0.*")), module=m
    ),
    "torch's class": lambda m: optim.Adam(
        m.named_parameters(), torch.tensor(0.1), weight_decay=0.1
    ),
    "no rate": lambda m: fo.Optimizer(m, fo.scale(-0.1)),
    "layer decay": lambda m: fo.Optimizer(
        m, fo.with_layer_decay(fo.sgd(0.1), 0.5, embeddings=fo.glob("0.*"), blocks=r"(\d)")
    ),
    "lbfgs": lambda m: fo.Optimizer(m, fo.lbfgs()),
    "sophia": lambda m: fo.Optimizer(m, fo.sophia(0.01, update_interval=2)),
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_has_the_groups_present_values(build, steps):
    model = network()
    optimizer = build(model)
    train(model, optimizer, steps)
    optimizer.param_groups[0]["lr"] *= 0.5
    _check(model, optimizer, steps)


def test_a_loaded_checkpoint_of_torchs_gives_the_state_that_init_would():
    model = network()
    theirs, ours = torch.optim.Adam(model.parameters(), 0.1), fo.Optimizer(model, fo.adam())
    train(model, theirs)
    ours.load_state_dict(theirs.state_dict())
    tx, params, state = ours.functional()
    assert optree.tree_map(lambda x: x.dtype, state) == fo.tree.map(
        lambda x: x.dtype, tx.init(params)
    )
    _check(model, ours, 3)


def test_the_copy_can_be_wrapped_to_learn_its_rate():
    model = network()
    optimizer = fo.Optimizer(model, fo.apply_if_finite(fo.adam(0.1)))
    train(model, optimizer)
    tx, params, state = optimizer.functional()

    def final(lr):
        learned = fo.with_groups(copy.deepcopy(tx), {"all": fo.Group(fo.glob("*"), lr=lr)})
        own = {**learned.init(params), **state}
        own.pop("metrics/lr")
        return _ahead(model, learned, params, own, 3)["0.bias"]

    assert torch.autograd.gradcheck(final, torch.tensor(0.1).double().requires_grad_())
    outer = fo.multi_steps(tx, 2)
    close(_ahead(model, outer, params, {**outer.init(params), **state}, 3, steps=1), params, 0)


def test_what_it_cannot_copy_is_refused():
    model = network()
    optimizer = fo.Optimizer(model, fo.schedule_free_sgd(0.1))
    tx = optimizer.functional()[0]
    with pytest.raises(ValueError, match="has the unknown 'other'"):
        tx.init({"other": torch.ones(1)})
    with pytest.raises(TypeError, match="Save the optimizer itself"):
        pickle.dumps(tx)
    optimizer.eval()
    with pytest.raises(ValueError, match="evaluation weights"):
        optimizer.functional()
    with pytest.raises(ValueError, match="lazy module"):
        fo.Optimizer(nn.LazyLinear(2), fo.sgd(0.1)).functional()
