"""clip, SAM, Adam and masked decay on a real model, in every form, against a plain loop."""

import pytest
import torch

import functorch_optim as fo

from .support import (
    FORMS,
    Run,
    batch,
    cloned,
    close,
    headline,
    loss_of,
    network,
    plain_sam_step,
    torch_headline,
)

STEPS = 12


def _model():
    return network(torch.nn.LayerNorm(7))


def _gradient(params, t):
    model, (x, y) = _model(), batch(t)
    return torch.func.grad(lambda w: ((torch.func.functional_call(model, w, x) - y) ** 2).mean())(
        params
    )


def _reference():
    model = _model()
    optimizer = torch_headline(model.named_parameters())
    for t in range(STEPS):
        plain_sam_step(optimizer, lambda t=t: loss_of(model, batch(t)).backward(), max_norm=0.5)
    return cloned(dict(model.named_parameters()))


@pytest.mark.parametrize("form", FORMS)
def test_it_matches_a_plain_sam_loop(form):
    run = Run(form, headline(), dict(_model().named_parameters())).step(_gradient, STEPS)
    close(run.params, _reference())


@pytest.mark.slow
def test_a_whole_training_step_compiles_into_one_graph():
    model, tx = _model(), headline()

    @torch.compile(fullgraph=True)
    def step(params, state, x, y):
        grad_fn = torch.func.grad(
            lambda w: ((torch.func.functional_call(model, w, x) - y) ** 2).mean()
        )
        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return fo.apply_updates(params, updates), state

    params = fo.detach(dict(model.named_parameters()))
    params, state = step(params, tx.init(params), *batch(0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for t in range(1, STEPS):
            params, state = step(params, state, *batch(t))
    close(params, _reference())
