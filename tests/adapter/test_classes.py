"""`functorch_optim.optim` and `optimizer_class`, against torch and in the tools that want them."""

import inspect
import pickle
import warnings

import pytest
import skorch
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn

import functorch_optim as fo
from functorch_optim import optim

from ..catalogue import NAMESAKES
from ..own_rules import soft_momentum
from ..support import batch, close, network, same, through_a_file, train, weights

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_optimizers import optim_db

DENSE = sorted(set(NAMESAKES) - {"LBFGS", "SparseAdam"})  # these two have their own tests
OPTION_SETS = [
    pytest.param(info.optim_cls.__name__, case.kwargs, id=f"{info.optim_cls.__name__}-{i}")
    for info in optim_db
    if info.optim_cls.__name__ in DENSE
    for i, case in enumerate(info.optim_inputs_func(device="cpu"))
]


def _run(build, steps=4, start=0, params=None):
    params = params or [nn.Parameter(w) for w in weights(network()) if w.ndim == 2]
    optimizer = build(params)
    for t in range(start, start + steps):
        for param in params:
            param.grad = (2 * param.detach() + t).sin()
        optimizer.step()
    return params, optimizer


def _loaded(cls, optimizer, **options):
    def build(params):
        new = cls(params, **options)
        new.load_state_dict(through_a_file(optimizer.state_dict()))
        return new

    return build


def test_every_class_of_torchs_is_there():
    theirs = {name for name in torch.optim.__all__ if inspect.isclass(getattr(torch.optim, name))}
    assert theirs - {"Optimizer"} == set(NAMESAKES)
    assert {case.values[0] for case in OPTION_SETS} == set(DENSE)
    assert optim.lr_scheduler is torch.optim.lr_scheduler


@pytest.mark.parametrize(("name", "options"), OPTION_SETS)
@pytest.mark.usefixtures("float64")
def test_torchs_own_option_sets_work_in_every_way(name, options):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    tolerance = 2e-3 if name == "Muon" else 1e-8  # torch iterates in bf16, and has float32 rates

    expected = _run(lambda params: theirs(params, **options), 6)[0]
    close(_run(lambda params: ours(params, **options), 6)[0], expected, tolerance)
    close(_run(lambda params: ours([{"params": params, **options}]), 6)[0], expected, tolerance)
    for first, second in [(theirs, ours), (ours, theirs)]:
        params, optimizer = _run(lambda params, cls=first: cls(params, **options), 3)
        close(_run(_loaded(second, optimizer), 3, 3, params)[0], expected, tolerance)


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.usefixtures("float64")
def test_a_chains_checkpoint_goes_back_to_torchs_foreach_step(name):
    options = {"decoupled_weight_decay": True, "weight_decay": 0.5} if "Adam" in name else {}
    options = {
        k: v for k, v in options.items() if k in inspect.signature(getattr(optim, name)).parameters
    }
    theirs, tx = getattr(torch.optim, name), getattr(fo, name.lower())(**options)
    params, optimizer = _run(lambda params: fo.Optimizer(params, tx), 3)

    def back(params):
        loaded = _loaded(theirs, optimizer)(params)
        loaded.param_groups[0]["foreach"] = True
        return loaded

    expected = _run(lambda params: theirs(params, **options), 6)[0]
    close(_run(back, 3, 3, params)[0], expected, 2e-3 if name == "Muon" else 1e-8)


def test_a_class_takes_torchs_call_as_it_is():
    arguments = 0.01, (0.5, 0.9), 1e-6, 0.2, True
    ours, optimizer = _run(lambda p: optim.AdamW(p, *arguments, fused=True, capturable=True))
    theirs, reference = _run(lambda p: torch.optim.AdamW(p, *arguments))
    close(ours, theirs)
    assert reference.param_groups[0].keys() <= optimizer.param_groups[0].keys()
    last = ["fused", "compile", "module", "step_in_backward", "replicas", "pipeline"]
    assert list(inspect.signature(optim.SGD).parameters)[-6:] == last
    with pytest.raises(TypeError, match="momentum"):
        optim.Adam(ours, momentum=0.9)
    with pytest.raises(ValueError, match=r"pure tx\.update"):
        optim.Adam(ours, differentiable=True)


def clipped_adam(lr=1e-3, max_norm=1.0, *, betas=(0.9, 0.999)):
    return fo.chain(fo.clip_by_global_norm(max_norm), fo.adam(lr, betas=betas))


Made = fo.optimizer_class(clipped_adam)


class Subclass(Made):
    pass


@pytest.mark.parametrize("cls", [optim.AdamW, Made, Subclass, fo.optimizer_class(fo.lion)])
def test_classes_and_their_instances_are_pickled(cls):
    model = network()
    optimizer = cls(model.parameters(), 0.1)
    train(model, optimizer)
    twin_class, *twins = pickle.loads(pickle.dumps((cls, model, optimizer)))
    assert twin_class is cls is type(twins[1])
    same(train(*twins, 3, 3), train(model, optimizer, 3, 3))


def test_a_made_class_has_its_functions_arguments():
    names = ["params", "lr", "max_norm", "betas", "compile", "module", "step_in_backward"]
    names += ["replicas", "pipeline"]
    assert (Made.__name__, list(inspect.signature(Made).parameters)) == ("ClippedAdam", names)
    with pytest.raises(ValueError, match=r"Pass fo\.adamw itself"):
        fo.optimizer_class(fo.adamw())


def test_skorch_fits_tunes_and_pickles():
    def fitted(cls, **options):
        x, y = batch(size=32)
        net = skorch.NeuralNetRegressor(
            network(), optimizer=cls, lr=0.05, max_epochs=2, train_split=None, verbose=0, **options
        )
        net = pickle.loads(pickle.dumps(net.fit(x, y).set_params(lr=0.01)))
        return weights(net.partial_fit(x, y).module_)

    expected = fitted(torch.optim.Adam, optimizer__betas=(0.5, 0.9))
    close(fitted(optim.Adam, optimizer__betas=(0.5, 0.9)), expected)
    close(fitted(Made, optimizer__betas=(0.5, 0.9), optimizer__max_norm=1e9), expected)


def _call(name, *args, **kwargs):
    return {
        "_target_": name if "." in name else f"functorch_optim.{name}",
        "_args_": args,
        **kwargs,
    }


def test_hydra_builds_classes_and_nested_chains():
    model, twin = network(), network()
    config = {"_target_": "functorch_optim.optim.AdamW", "_partial_": True, "betas": [0.5, 0.9]}
    optimizer = instantiate(config)(model.parameters())
    close(
        train(model, optimizer), train(twin, torch.optim.AdamW(twin.parameters(), betas=(0.5, 0.9)))
    )
    through_a_file(optimizer.state_dict())

    rate, bias = _call("linear_schedule", 0.1, 0.0, 9), _call("glob", "*bias")
    stages = (
        _call("clip", 1.0),
        _call("tests.own_rules.soft_momentum"),
        _call("adamw", rate, betas=[0.5, 0.9]),
    )
    groups = {"bias": _call("Group", bias, lr=_call("times", 2), betas=[0.1, 0.2])}
    built = instantiate(_call("with_groups", _call("chain", *stages), groups), _convert_="object")
    inner = fo.adamw(fo.linear_schedule(0.1, 0.0, 9), betas=(0.5, 0.9))
    own = fo.Group(fo.glob("*bias"), lr=fo.times(2), betas=(0.1, 0.2))
    assert built == fo.with_groups(fo.chain(fo.clip(1.0), soft_momentum(), inner), {"bias": own})


def test_omegaconfs_lists_are_betas_anywhere():
    betas, model, twin = OmegaConf.create([0.5, 0.9]), network(), network()
    optimizer = fo.Optimizer([{"params": model.parameters(), "betas": betas}], fo.adam())
    close(train(model, optimizer), train(twin, fo.Optimizer(twin, fo.adam(betas=betas))))
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["betas"] == (0.5, 0.9)
