"""`step_in_backward`, against the same chain stepped in the usual way."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim.config import from_config

from ..catalogue import NAMES, RATE, in_six_bytes, rules_of, runnable, takes_whole_trees
from ..support import batch, close, loss_of, network, same, through_a_file, train, weights


class Model(nn.Module):
    """It has a tied weight, a layer that only some steps use, and one that none does."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.layers = nn.ModuleList([nn.Linear(8, 8) for _ in range(5)])
        self.layers[1].weight = self.layers[0].weight
        self.calls, self.reentrant = 0, reentrant
        self.double()

    def forward(self, x):
        x, self.calls = self.embed(x), self.calls + 1
        for layer in self.layers[: 3 + self.calls % 2]:
            block = nn.Sequential(layer, nn.Tanh())
            x = (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return self.head(x)


def both_ways(tx, build=Model, steps=4, scheduler=lambda optimizer: None, **options):
    results = []
    for in_backward in (True, False):
        model = build()
        optimizer = fo.Optimizer(model, tx, step_in_backward=in_backward, **options)
        trained = train(model, optimizer, steps, scheduler=scheduler(optimizer))
        rates = [group.get("lr") for group in optimizer.param_groups]
        results.append((trained, optimizer.state_dict()["state"], optimizer.metrics(), rates))
    return results


def needs_all_gradients(name):
    rules = rules_of(runnable(name))
    return any(r.role == "ascent" or (r.sums and not r.sums_per_leaf) for r in rules)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(4)
def test_it_equals_the_usual_way_or_is_refused_at_once(name):
    if needs_all_gradients(name) or takes_whole_trees(name):
        reason = "whole trees" if takes_whole_trees(name) else "all gradients"
        with pytest.raises(ValueError, match=reason):
            fo.Optimizer(Model(), runnable(name), step_in_backward=True)
    else:
        close(*both_ways(runnable(name)), 1e-12)


CHAINS = {
    "adamw": fo.adamw(0.01, mask=fo.min_ndim(2)),
    "six bytes": in_six_bytes(fo.lamb(0.01)),
    "without gradients": fo.chain(fo.multi_steps(fo.adam(0.01), 2), fo.average_weights(0.5)),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.usefixtures("unpacked")
def test_large_leaves_a_scheduler_and_checkpointing(name):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)

    close(*both_ways(CHAINS[name], lambda: Model(reentrant=False), scheduler=scheduler), 1e-12)


@pytest.mark.slow
def test_when_compiled():
    tx = fo.chain(fo.sgd(RATE), fo.average_weights(0.5))
    close(both_ways(tx, network, compile=True)[0], both_ways(tx, network)[1])


def test_it_equals_torch_through_the_classes_and_a_config():
    def trained(build):
        model = Model()
        return train(model, build(model.parameters()))

    expected = trained(torch.optim.AdamW)
    close(trained(lambda p: optim.AdamW(p, step_in_backward=True)), expected)
    close(trained(lambda p: fo.optimizer_class(fo.adamw)(p, step_in_backward=True)), expected)
    tx = from_config({"optimizer": "adamw"})
    close(trained(lambda p: fo.Optimizer(p, tx, step_in_backward=True)), expected)


def test_gradients_are_freed_as_the_backward_pass_goes_on():
    model = nn.Sequential(*[nn.Linear(200, 200) for _ in range(8)])
    optimizer, grads, alive = fo.Optimizer(model, fo.adamw(), step_in_backward=True), [], []

    def count(grad):
        alive.append(sum(each() is not None for each in grads))

    for layer in model:
        layer.weight.register_hook(count)
        layer.weight.register_hook(lambda grad: grads.append(weakref.ref(grad.untyped_storage())))
    for _ in range(2):
        model(torch.randn(2, 200)).sum().backward()
        assert all("freed" in repr(param.grad) for param in model.parameters())
        optimizer.step()
        assert all(param.grad is None for param in model.parameters())
    assert len(alive) == 16 and max(alive) == 0


def test_reentrant_checkpoints_work_unless_they_share_a_weight():
    def untied():
        model = Model(reentrant=True)
        model.layers[1].weight = copy.deepcopy(model.layers[0].weight)
        return model

    close(*both_ways(fo.adam(0.01), untied), 1e-12)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        both_ways(fo.adam(0.01), lambda: Model(reentrant=True))


def test_parameters_may_be_added_and_unfrozen_and_the_run_resumed_or_copied():
    results = []
    for in_backward in (True, False):
        model, tx = Model(), fo.adamw(RATE)
        model.embed.requires_grad_(False)
        first = [*model.embed.parameters(), *model.head.parameters()]
        optimizer = fo.Optimizer(first, tx, step_in_backward=in_backward)
        model.layers.requires_grad_(False)
        train(model, optimizer, 2)
        model.requires_grad_(True)
        optimizer.add_param_group({"params": model.layers.parameters()})
        train(model, optimizer, 2)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        model, optimizer = copy.deepcopy((model, optimizer))
        loss_of(model, batch()).backward()
        assert any(type(param.grad) is torch.Tensor for param in model.parameters()) != in_backward
        optimizer.step()
        results.append(weights(model))
    close(*results, 1e-12)


@pytest.fixture
def stepped():
    """A model and its optimizer after a backward pass."""
    model = network()
    optimizer = fo.Optimizer(model, fo.sgd(0.1), step_in_backward=True)
    loss_of(model, batch()).backward()
    return model, optimizer


def test_accumulation_raises_and_steps_nothing_twice(stepped):
    model, optimizer = stepped
    before = weights(model)
    with pytest.raises(ValueError, match=r"second gradient.*multi_steps"):
        loss_of(model, batch(1)).backward()
    optimizer.step()
    same(weights(model), before)


@pytest.mark.parametrize("late", ["zero_grad", "state_dict"])
def test_what_comes_too_late_raises(stepped, late):
    with pytest.raises(ValueError, match="too late"):
        getattr(stepped[1], late)()


def test_a_rate_or_a_gradient_that_is_set_after_the_backward_pass_raises(stepped):
    model, optimizer = stepped
    optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(ValueError, match="new 'lr' came too late"):
        optimizer.step()
    loss_of(model, batch()).backward()
    model[0].bias.grad = torch.ones_like(model[0].bias)
    with pytest.raises(ValueError, match="had no effect"):
        optimizer.step()


def test_a_scaler_and_an_updater_that_needs_the_gradients_raise():
    model, scaler = network(dtype=torch.float32), torch.amp.GradScaler("cpu")
    optimizer = fo.Optimizer(model, fo.adam(), step_in_backward=True)
    for options in (
        {"grad_scaler": scaler},
        {"clip_fn": "norm", "clip_value": 1},
        {"sam": fo.sam()},
    ):
        with pytest.raises(ValueError, match="no gradient is left"):
            fo.Updater(model, optimizer, **options)
    with pytest.raises(ValueError, match="cannot accumulate"):
        fo.Updater(model, optimizer).apply(lambda: 0, accumulate=True)
    scaler.scale(loss_of(model, batch(dtype=torch.float32))).backward()
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    "across",
    [torch.mean, lambda x: x.flip(-1), lambda x: x.cumsum(-1), lambda x: x * 0 + x.numpy().max()],
)
def test_scalars_that_mix_the_leaves_sums_are_refused(across):
    @fo.traceable
    class equalize(fo.Rule):
        sums, sums_per_leaf = ("squares",), True

        def measure(self, grad, state, param, s):
            return (grad * grad,)

        def scalars(self, s):
            return {"gain": (across(s.squares) / (s.squares + 1e-12)).sqrt()}

        def update_leaf(self, grad, state, param, s):
            return grad * s.gain, {}

    with pytest.raises(ValueError, match="equalize"):
        fo.Optimizer(network(), fo.chain(equalize(), fo.sgd(0.1)), step_in_backward=True)


def test_plain_functions_are_refused():
    plain = fo.GradientTransformation(lambda params: (), lambda updates, state: (updates, state))
    with pytest.raises(ValueError, match="whole trees"):
        fo.Optimizer(network(), fo.chain(plain, fo.sgd(0.1)), step_in_backward=True)


def test_the_hooks_go_with_the_optimizer_and_the_newest_one_steps():
    model, twin = network(), network()
    old = fo.Optimizer(model, fo.sgd(5.0), step_in_backward=True)
    new = fo.Optimizer(model, fo.sgd(0.1), step_in_backward=True)
    close(train(model, new), train(twin, torch.optim.SGD(twin.parameters(), 0.1)))
    before = weights(model)
    gc.disable()
    try:
        del old, new
        loss_of(model, batch()).backward()
    finally:
        gc.enable()
    same(weights(model), before)
    assert all(p.grad is not None and not p._post_accumulate_grad_hooks for p in model.parameters())


@pytest.mark.parametrize("added", [False, True])
def test_the_hooks_of_an_older_optimizer_leave_a_newer_ones_step_alone(added):
    model, twin = network(), network()
    old = fo.Optimizer(model, fo.sgd(1.0), step_in_backward=True)
    fo.Optimizer(model, fo.sgd(0.5))
    gc.collect()
    first, *rest = model.parameters()
    new = fo.Optimizer([first] if added else model, fo.sgd(0.1))
    if added:
        new.add_param_group({"params": rest})
    same(train(model, new), train(twin, fo.Optimizer(twin, fo.sgd(0.1))))
    same(train(model, old), train(twin, fo.Optimizer(twin, fo.sgd(1.0))))


@pytest.mark.parametrize("then", ["save", "zero_grad", "model.zero_grad"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_after_a_backward_pass_that_raised_one_can_save_or_skip_the_batch(error, then):
    def stop(grad):
        raise error

    model = network()
    optimizer = fo.Optimizer(model, fo.adamw(RATE), step_in_backward=True)
    train(model, optimizer)
    (hidden := model[:2](batch()[0])).register_hook(stop)
    with pytest.raises(error) as kept:  # Its traceback must not hide the interrupt.
        model[2](hidden).sum().backward()
    twin = copy.deepcopy(model)
    resumed = fo.Optimizer(twin, fo.adamw(RATE))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert [int(entry["step"]) for entry in resumed.state.values()] == [3, 3, 4, 4]
    if then != "save":
        (optimizer if then == "zero_grad" else model).zero_grad()
    loss_of(model, batch(0)).backward()
    with pytest.raises(ValueError, match="comes too late"):
        optimizer.zero_grad()
    optimizer.step()
    close(weights(model), train(twin, resumed, 1))
    assert kept.type is error


@pytest.mark.parametrize(
    "use",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 1.0),
        lambda params: nn.utils.clip_grad_norm_(params[-1], 1.0, foreach=False),
        lambda params: nn.utils.clip_grad_value_(params, 1.0),
        lambda params: params[0].grad.data.clamp_(-1, 1),
        lambda params: params[0].grad.norm(),
    ],
)
def test_a_use_of_the_freed_gradients_raises_and_the_run_can_go_on(use):
    model, twin = network(), network()
    optimizer = fo.Optimizer(model, fo.adam(), step_in_backward=True)
    loss_of(model, batch()).backward()
    with pytest.raises(ValueError, match="has used and freed this gradient"):
        use(list(model.parameters()))
    assert model[0].weight.grad.shape == model[0].weight.shape
    optimizer.step()
    loss_of(twin, batch()).backward()
    fo.Optimizer(twin, fo.adam()).step()
    close(weights(model), weights(twin))


def test_a_scalars_hook_that_reads_a_value_may_mix_leaves_in_another_branch():
    @fo.traceable
    class mixes_later(fo.Rule):
        leaf_scalars = {"calls": 0}
        tree_scalars = {"turn": 0}

        def scalars(self, s):
            calls = s.calls.mean().expand_as(s.calls) if s.turn > 9 else s.calls
            return {"calls": calls + 1, "turn": s.turn + 1}

    with pytest.raises(ValueError, match="several leaves"):
        fo.Optimizer(network(), fo.chain(mixes_later(), fo.sgd()), step_in_backward=True)
