"""Every kind of tree that `torch.func` takes."""

import collections
import dataclasses

import optree
import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from ..support import close, random_params, same, through_a_file, trained

Pair = collections.namedtuple("Pair", "weight bias")


@dataclasses.dataclass
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor


torch.export.register_dataclass(Layer)
FLAT = random_params({"0.weight": (3, 2), "0.bias": (3,), "1.weight": (2, 3), "1.bias": (2,)})
TX = fo.chain(fo.sam(), fo.adamw(0.1, weight_decay=0.5, mask=~fo.glob("*.bias")))
each_kind = pytest.mark.parametrize("kind", [Pair, Layer])


def nested(kind, flat):
    return [kind(flat[f"{i}.weight"].clone(), flat[f"{i}.bias"].clone()) for i in range(2)]


def flattened(layers):
    return {f"{i}.{k}": getattr(x, k) for i, x in enumerate(layers) for k in ("weight", "bias")}


def loss(flat):
    return sum(w.sin().sum() for w in flat.values())


@each_kind
@pytest.mark.parametrize("in_place", [False, True])
def test_fields_are_leaves_with_names(kind, in_place):
    grad_fn = torch.func.grad(lambda layers: loss(flattened(layers)))
    params, step = nested(kind, FLAT), fo.make_step(TX)
    state = TX.init(params)
    for _ in range(3):
        if in_place:
            params, state = step(grad_fn(params), state, params, grad_fn=grad_fn)
        else:
            updates, state = TX.update(grad_fn(params), state, params, grad_fn=grad_fn)
            params = fo.apply_updates(params, updates)
        state = fo.load_state_dict(TX, through_a_file(fo.state_dict(TX, state)), params)
    assert (type(params[0]), set(state["exp_avg"])) == (kind, set(FLAT))
    close(flattened(params), trained("pure", TX, FLAT, 3, lambda w, t: torch.func.grad(loss)(w)))


@each_kind
def test_the_contract_holds_on_them(kind):
    check_transformation(fo.chain(fo.add_noise(0.1, 0.5), TX), nested(kind, FLAT))


@each_kind
def test_masks_rates_and_missing_gradients_may_come_in_the_same_containers(kind):
    ones = kind(torch.ones(()), torch.ones(()))
    tx = fo.sgd(kind(0.5, 0.25), weight_decay=1.0, mask=kind(True, False))
    moved = [tx.update(g, tx.init(ones), ones)[0] for g in (ones, kind(None, ones.bias))]
    assert [(float(u.weight), float(u.bias)) for u in moved] == [(-1, -0.25), (0, -0.25)]


@each_kind
def test_the_tree_functions_look_inside_them(kind):
    tree = kind(torch.tensor(3.0, requires_grad=True), torch.tensor(4.0))
    assert not fo.detach(tree).weight.requires_grad
    assert float(fo.global_norm(fo.detach(tree))) == 5


def test_a_namedtuples_fields_also_go_by_position():
    params = nested(Pair, FLAT)
    by_position, by_name = (fo.sgd(1.0, weight_decay=1.0, mask=fo.glob(p)) for p in ("*.0", "*t"))
    same(*[tx.update(params, tx.init(params), params) for tx in (by_position, by_name)])
    as_tuples = optree.tree_map(torch.clone, [tuple(pair) for pair in params])
    same(*[by_name.update(g, by_name.init(params), params) for g in (as_tuples, params)])


@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_instance_of_finds_a_weight_under_a_parametrization(wrap):
    model = nn.Sequential(wrap(nn.Linear(2, 2)), wrap(nn.Conv1d(2, 2, 1)))
    names = [name for name, _ in model.named_parameters() if name.startswith("0.")]
    assert fo.instance_of(model, nn.Linear).names == tuple(sorted(names))


@pytest.mark.parametrize("kind", ["dict", "TensorDict", "TensorDictParams"])
def test_an_optimizer_takes_a_mapping_and_knows_its_names(kind):
    import tensordict

    named = {name: nn.Parameter(w.clone()) for name, w in FLAT.items()}
    nested = {i: {key: named[f"{i}.{key}"] for key in ("weight", "bias")} for i in "01"}
    if kind != "dict":
        nested = tensordict.TensorDict(nested)
    if kind == "TensorDictParams":
        nested = tensordict.TensorDictParams(nested)
    tx = fo.adamw(0.1, weight_decay=0.5, mask=~fo.glob("*.bias"))
    optimizer = fo.Optimizer(nested, tx)
    for param in named.values():
        param.grad = param.detach().sin()
    optimizer.step()
    groups = [
        {"params": [named["0.weight"], named["1.weight"]], "weight_decay": 0.5},
        {"params": [named["0.bias"], named["1.bias"]], "weight_decay": 0.0},
    ]
    actual = {name: param.detach().clone() for name, param in named.items()}
    with torch.no_grad():
        for name, param in named.items():
            param.copy_(FLAT[name])
    torch.optim.AdamW(groups, 0.1).step()
    close(actual, named)


def test_a_dataclass_that_is_not_registered_is_told_how():
    unregistered = dataclasses.make_dataclass("Weights", ["w"])
    with pytest.raises(ValueError, match=r"register_dataclass\(Weights\)"):
        fo.adam().init(unregistered(torch.ones(1)))
