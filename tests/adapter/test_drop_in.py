"""Code that works with `torch.optim`, after the one changed import."""

import copy
import importlib
import inspect
import pathlib
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim import optim

from ..catalogue import NAMESAKES
from ..support import LARGE, close, network, same, through_a_file, train

MANUAL = pathlib.Path(__file__).parents[2].joinpath("docs", "from-torch.md").read_text()
DIFFERENCES = MANUAL.partition("## Differences")[2]
ALL_STATE = {"momentum": 0.5, "amsgrad": True, "centered": True}


def closure_for(optimizer, w, sparse=False):
    def closure():
        optimizer.zero_grad()
        (loss := w.cosh().sum()).backward()
        w.grad = w.grad.to_sparse(1) if sparse else w.grad
        return loss

    return closure


def surface(module, name):
    """The names that a stepped optimizer shows, wherever it shows any."""
    w, known = nn.Parameter(torch.eye(2).double()), inspect.signature(getattr(torch.optim, name))
    options = {key: value for key, value in ALL_STATE.items() if key in known.parameters}
    optimizer = getattr(module, name)([w], **options)
    optimizer.step(closure_for(optimizer, w, sparse=name == "SparseAdam"))
    saved = optimizer.state_dict()
    return {
        "attributes": {key for key in dir(optimizer) if not key.startswith("_")},
        "checkpoint": set(saved),
        "defaults": set(optimizer.defaults),
        "group": set(optimizer.param_groups[0]),
        "saved group": set(saved["param_groups"][0]),
        "state": set(optimizer.state[w]),
        "saved state": set(saved["state"][0]),
    }


@pytest.mark.parametrize("name", NAMESAKES)
def test_the_manual_lists_every_name_in_which_a_class_differs_from_torchs(name):
    ours, theirs = surface(optim, name), surface(torch.optim, name)
    assert theirs["attributes"] <= ours["attributes"]
    for place in ours:
        differing = {key.partition("/")[0] for key in ours[place] ^ theirs[place]}
        if name != "LBFGS" and place not in ("attributes", "checkpoint"):
            assert not differing, place
        assert not [key for key in differing if f"`{key}" not in DIFFERENCES], place


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_class_is_a_subclass_wherever_torchs_is(name):
    for base in NAMESAKES:
        expected = issubclass(getattr(torch.optim, name), getattr(torch.optim, base))
        assert issubclass(getattr(optim, name), getattr(torch.optim, base)) == expected
        assert issubclass(getattr(optim, name), getattr(optim, base)) == expected


@pytest.mark.parametrize("name", ["lr_scheduler", "swa_utils", "optimizer"])
def test_torchs_modules_import_by_our_path(name):
    ours = importlib.import_module(f"functorch_optim.optim.{name}")
    assert ours is importlib.import_module(f"torch.optim.{name}")


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_counts_as_torchs_does_also_after_a_resume(search):
    def counts(module):
        w = nn.Parameter(torch.tensor([2.0, -1.0, 0.5]).double())
        saved = None
        for _ in range(2):
            optimizer = module.LBFGS([w], max_iter=2, max_eval=99, line_search_fn=search)
            if saved is not None:
                optimizer.load_state_dict(saved)
            optimizer.step(closure_for(optimizer, w))
            saved = through_a_file(optimizer.state_dict())
        return saved["state"][0]["n_iter"], optimizer.state[w]["func_evals"], optimizer._numel()

    assert counts(optim) == counts(torch.optim)


def test_lbfgs_resumes_although_it_began_at_the_minimum():
    w = nn.Parameter(torch.zeros(2))
    optimizer, resumed = optim.LBFGS([w]), optim.LBFGS([w])
    optimizer.step(closure_for(optimizer, w))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (resumed.state[w]["n_iter"], resumed.state[w]["func_evals"]) == (0, 1)


def test_lbfgs_moves_a_parameter_without_a_gradient_as_torchs_does():
    def fitted(module):
        a, b = [nn.Parameter(torch.tensor([2.0, 3.0]).double()) for _ in "ab"]
        optimizer = module.LBFGS([a, b], max_iter=3, max_eval=99)
        for used in ([a, b], [a]):

            def closure(used=used):
                optimizer.zero_grad()
                (loss := sum((w**4).sum() for w in used)).backward()
                return loss

            optimizer.step(closure)
        assert b.grad is None
        return torch.cat([a, b])

    close(fitted(optim), fitted(torch.optim))


@pytest.mark.parametrize("name", sorted(set(NAMESAKES) - {"LBFGS", "SparseAdam", "Muon"}))
@pytest.mark.usefixtures("float64")
def test_a_rate_may_overshoot_zero_as_in_torch(name):
    def trained(module):
        optimizer = getattr(module, name)((model := network()).parameters(), lr=1e-3)
        train(model, optimizer)
        optimizer.param_groups[0]["lr"] = -2e-5
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        return train(model, optimizer, 1, 3)

    close(trained(optim), trained(torch.optim), 1e-8)


@pytest.mark.parametrize("shapes", [[(7,)], [(7,)] * 12, [LARGE]], ids=["one", "packed", "large"])
@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adagrad"])
@pytest.mark.usefixtures("float64")
def test_workers_share_state_in_shared_memory(name, shapes):
    def together(module):
        params = [torch.ones(shape).share_memory_() for shape in shapes]
        first, second = (getattr(module, name)(params, lr=0.2) for _ in "12")
        for t, worker in enumerate([first, second, first, second, second, first]):
            for w in params:
                w.grad = (w + t).sin()
            worker.step()
            for w in params if t == 0 else ():
                second.state[w] = {k: x.share_memory_().detach() for k, x in first.state[w].items()}
        return (
            params,
            [dict(first.state[w]) for w in params],
            [dict(second.state[w]) for w in params],
        )

    close(together(optim), together(torch.optim))


def test_adagrad_shares_its_sums():
    optimizer = optim.Adagrad([w := nn.Parameter(torch.ones(3))], initial_accumulator_value=1.0)
    optimizer.share_memory()
    seen_by_others, w.grad = optimizer.state[w]["sum"].detach(), torch.full((3,), 2.0)
    optimizer.step()
    assert seen_by_others.is_shared()
    assert seen_by_others.tolist() == [5.0] * 3


@pytest.mark.parametrize("kept", [{"s": torch.ones(2)}, 3, [torch.ones(1)]])
@pytest.mark.parametrize("build", [optim.AdamW, lambda params: fo.Optimizer(params, fo.adamw())])
def test_state_under_a_key_that_is_no_parameter_is_kept(build, kept):
    model, twin = network(), network()
    optimizer = build(model.parameters())
    optimizer.state["tool"] = copy.deepcopy(kept)
    train(model, optimizer)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    same(train(model, optimizer, 3, 3), train(twin, build(twin.parameters()), 6))
    same(optimizer.state_dict()["state"]["tool"], kept)


def test_a_key_that_torch_lacks_still_takes_effect_in_a_group():
    model, twin = network(), network()
    optimizer = optim.RMSprop(model.parameters(), momentum=0.5)
    optimizer.param_groups[0]["dampening"] = 0.5
    train(model, optimizer)
    resumed = optim.RMSprop(model.parameters())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    chained = fo.Optimizer(
        [{"params": twin.parameters(), "dampening": 0.5}], fo.rmsprop(momentum=0.5)
    )
    expected = train(twin, chained, 6)
    close(train(model, resumed, 3, 3), expected)


def test_a_classs_checkpoint_keeps_its_count_for_a_chain_with_a_schedule():
    optimizer = optim.SGD((model := network()).parameters(), momentum=0.9)
    train(model, optimizer)
    rate = fo.linear_schedule(0.0, 1.0, 10)
    scheduled = fo.Optimizer(model.parameters(), fo.sgd(rate, momentum=0.9))
    scheduled.load_state_dict(through_a_file(optimizer.state_dict()))
    assert scheduled.param_groups[0]["lr"] == float(rate(3))


CLOSURE_USERS = {
    "L-BFGS": lambda params: fo.Optimizer(params, fo.lbfgs()),
    "the class": lambda params: optim.LBFGS(params, max_iter=2, line_search_fn="strong_wolfe"),
    "SAM": lambda params: fo.Optimizer(params, fo.chain(fo.sam(), fo.sgd(0.01))),
}


@pytest.mark.parametrize("style", ["assigned", "zeroed", "copied", "penalty first"])
@pytest.mark.parametrize("name", CLOSURE_USERS)
def test_a_closure_may_make_its_gradient_in_any_way(name, style):
    def losses(style):
        w = nn.Parameter(torch.tensor([1.5, -0.5]).double())
        optimizer, w.grad = CLOSURE_USERS[name]([w]), torch.ones_like(w)

        def closure():
            if style == "usual":
                optimizer.zero_grad()
            loss = w.cosh().sum()
            loss = loss + torch.autograd.grad(loss, w, create_graph=True)[0].square().sum()
            if style == "assigned":
                (w.grad,) = torch.autograd.grad(loss, w)
            elif style == "copied":
                w.grad.copy_(*torch.autograd.grad(loss, w))
            else:
                w.grad.zero_() if style == "zeroed" else optimizer.zero_grad()
                loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    assert losses(style) == losses("usual")


@pytest.mark.parametrize("added", [False, True])
def test_one_parts_maximize_does_not_reach_another(added):
    up, down = nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(1))
    parts = {"up": (fo.min_ndim(2), fo.sgd(1.0, maximize=True)), "down": (None, fo.sign_sgd(1.0))}
    optimizer = fo.Optimizer([up] if added else [up, down], fo.partition(parts))
    if added:
        optimizer.add_param_group({"params": [down]})
    (up.sum() + down.sum()).backward()
    optimizer.step()
    assert (up.unique().item(), down.item()) == (1, -1)


@pytest.mark.parametrize("name", [name for name in NAMESAKES if name != "LBFGS"])
def test_a_class_has_the_signature_of_the_installed_torchs(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (optim, torch.optim))
    forms = [[(p.name, p.kind, p.default) for p in each.values()] for each in (ours, theirs)]
    assert forms[0][: len(theirs)] == forms[1]
    assert list(ours)[len(theirs) :] == list(inspect.signature(fo.Optimizer).parameters)[2:]


def test_completion_offers_the_names_that_come_from_torch():
    assert {"lr_scheduler", "swa_utils", "Optimizer"} <= set(dir(optim))
    assert "optim" in dir(fo)


LIGHTNING_CLI = """
import torch, functorch_optim.config, functorch_optim.integrations.lightning
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

arguments = ["--optimizer", "AdamW", "--optimizer.lr", "0.5", "--trainer.logger", "false"]
cli = LightningCLI(BoringModel, args=arguments, run=False)
assert type(cli.model.configure_optimizers()) is torch.optim.AdamW

arguments[1] = "functorch_optim.optim.AdamW"
optimizer = LightningCLI(BoringModel, args=arguments, run=False).model.configure_optimizers()
assert type(optimizer) is functorch_optim.optim.AdamW and optimizer.defaults["lr"] == 0.5
"""


@pytest.mark.slow
def test_importing_the_package_leaves_lightning_cli_its_short_names(tmp_path):
    subprocess.check_call([sys.executable, "-c", LIGHTNING_CLI], cwd=tmp_path)
