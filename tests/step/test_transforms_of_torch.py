"""The pure update under forward mode, `fullgraph=True` and `while_loop`."""

import collections

import optree
import pytest
import torch
import torch.autograd.forward_ad as forward
from torch._higher_order_ops.while_loop import while_loop

import functorch_optim as fo

from ..catalogue import OPTIMIZERS, runnable
from ..support import close, random_params, trained

PARAMS = random_params({"w": (2, 3), "b": (2,)})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_forward_mode_equals_reverse_mode_also_at_a_zero_gradient(name):
    tx = runnable(name)

    def moved(grad):
        return tx.update({"w": grad}, tx.init({"w": PARAMS["w"]}), {"w": PARAMS["w"]})[0]["w"]

    grad, tangent = PARAMS["w"].sin() * torch.tensor([0, 1, 1]), PARAMS["w"].cos()
    expected = (torch.func.jacrev(moved)(grad) * tangent).sum((-2, -1))
    with forward.dual_level():
        close(forward.unpack_dual(moved(forward.make_dual(grad, tangent))).tangent, expected)
    close(torch.func.jvp(moved, (grad,), (tangent,))[1], expected)


def _step(tx, params, state):
    updates, state = tx.update(optree.tree_map(torch.sin, params), state, params)
    return fo.apply_updates(params, updates), state


Pair = collections.namedtuple("Pair", "w b")
MASK, RATES = {"w": True, "b": False}, {"w": 0.1, "b": fo.linear_schedule(0.5, 0.1, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "params"),
    [
        (fo.sgd(0.5, weight_decay=0.1, mask=MASK), PARAMS),
        (fo.adamw(mask=lambda params: optree.tree_map(lambda w: w.ndim > 1, params)), PARAMS),
        (fo.sgd(RATES), PARAMS),
        (fo.sgd({"w": torch.tensor(0.1), "b": 0.5}), PARAMS),
        (fo.partition({"a": (MASK, fo.adam()), "b": (None, fo.sgd())}), PARAMS),
        (fo.adamw(mask=fo.glob("*w")), [Pair(**PARAMS)]),
    ],
    ids=["mask tree", "mask function", "rate tree", "tensor in a tree", "parts", "namedtuple"],
)
def test_it_traces_into_one_graph(tx, params):
    torch.compiler.reset()
    traced = torch.compile(_step, fullgraph=True, backend="eager")
    close(traced(tx, params, tx.init(params)), _step(tx, params, tx.init(params)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        fo.adam(0.1),
        fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATES, mask=MASK)),
        fo.chain(fo.freeze(fo.glob("b")), fo.multi_steps(fo.lookahead(fo.sgd(0.1), 2), 2)),
    ],
    ids=["adam", "clipped", "gated"],
)
def test_it_runs_inside_while_loop(tx):
    torch.compiler.reset()
    _, params, _ = while_loop(
        lambda i, params, state: i < 4,
        lambda i, params, state: (i + 1, *_step(tx, params, state)),
        (torch.tensor(0), PARAMS, tx.init(PARAMS)),
    )
    close(params, trained("pure", tx, PARAMS, 4, lambda w, t: optree.tree_map(torch.sin, w)))
