"""Under `torch.compile`, a traceable chain is guarded by its values, and any other by its code."""

import dataclasses
import gc
import pickle

import pytest
import torch

import functorch_optim as fo

from ..support import close

SETTING = {"factor": 1.0}


@pytest.fixture
def compiled():
    """A compiled first step of any chain, with the graphs that Dynamo has made for it."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def step(tx, state, w):
        return fo.apply_updates(w, tx.update(w, state, w)[0])

    def run(tx):
        w = {"w": torch.ones(2)}
        return step(tx, tx.init(w), w)["w"][0].item()

    run.graphs = graphs
    return run


def test_equal_chains_share_one_small_graph_and_others_do_not(compiled):
    def chain(lr, pattern="w"):
        decay = fo.add_decayed_weights(1.0, mask=fo.glob(pattern, optional=True))
        return fo.chain(decay, fo.sgd(fo.linear_schedule(lr, 0.0, 10)))

    assert compiled(chain(0.25)) == 0.5
    gc.collect()
    assert compiled(pickle.loads(pickle.dumps(chain(0.25)))) == 0.5
    assert len(compiled.graphs) == 1
    assert "mul" not in compiled.graphs[0].code and "_update_in_one_call" in compiled.graphs[0].code
    assert compiled(chain(0.125)) == 0.75
    assert compiled(chain(0.25, "other")) == 0.75


@dataclasses.dataclass(frozen=True)
class by_setting(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad * SETTING["factor"], {}


def setting_schedule(count):
    return 0.25 * SETTING["factor"] + 0 * count


UNDECLARED = {
    "rule": fo.chain(by_setting(), fo.sgd(0.25)),
    "schedule": fo.sgd(setting_schedule),
    "function": fo.chain(
        fo.stateless(lambda updates, _: {"w": updates["w"] * SETTING["factor"]}), fo.sgd(0.25)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("tx", UNDECLARED.values(), ids=UNDECLARED)
def test_undeclared_code_is_right_whatever_it_reads(tx, compiled, monkeypatch):
    assert compiled(tx) == 0.75
    monkeypatch.setitem(SETTING, "factor", 2.0)
    assert compiled(tx) == 0.5


@pytest.mark.slow
def test_a_rate_that_is_a_tensor_is_no_constant(compiled):
    lr = torch.tensor(0.25)
    tx = fo.sgd(lr)
    assert compiled(tx) == 0.75
    lr.fill_(0.5)
    assert compiled(tx) == 0.5


@pytest.mark.slow
def test_derivatives_and_vmap_pass_through_the_one_call():
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(0.1, eps=0.1))

    def step(w, state):
        return fo.apply_updates(w, tx.update(w.sin(), state, w)[0])

    def slopes(function):
        w = torch.linspace(1, 2, 6).view(2, 3).requires_grad_()
        members = function(w, torch.func.vmap(tx.init)(w.detach()))
        return torch.autograd.grad(members.square().sum(), w)

    torch.compiler.reset()
    compiled = torch.compile(torch.func.vmap(step), backend="aot_eager", fullgraph=True)
    close(slopes(compiled), slopes(torch.func.vmap(step)), 1e-6)
