"""Grafting, against its formula on the steps of torch's optimizers."""

import pytest
import torch
from torch import nn

import functorch_optim as fo

from ..support import FORMS, close, random_params, torch_trained, trained, wavy


@pytest.mark.parametrize("form", FORMS[:-1])
def test_each_leaf_gets_the_first_direction_at_the_second_length(form):
    params = random_params()
    tx = fo.graft(fo.rmsprop(7.0, momentum=0.5), fo.adamw(0.1, weight_decay=0.3))
    ours = trained(form, tx, params)
    copies = [{key: nn.Parameter(w.clone()) for key, w in params.items()} for _ in range(2)]
    optimizers = (
        torch.optim.RMSprop(copies[0].values(), 7.0, momentum=0.5),
        torch.optim.AdamW(copies[1].values(), 0.1, weight_decay=0.3),
    )
    for t in range(6):
        for named, optimizer in zip(copies, optimizers, strict=True):
            for key, grad in wavy(params, t).items():
                named[key].data, named[key].grad = params[key].clone(), grad
            optimizer.step()
        steps = {key: [own[key].detach() - w for own in copies] for key, w in params.items()}
        params = {key: params[key] + d * m.norm() / d.norm() for key, (d, m) in steps.items()}
    close(ours, params)


def test_a_scheduler_sets_the_rate_of_the_magnitude():
    def scheduled(named):
        optimizer = fo.Optimizer(named.items(), fo.graft(fo.sgd(1.0), fo.adam(0.1)))
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    tx, params = fo.graft(fo.sgd(1.0), fo.adam(fo.exponential_decay(0.1, 1, 0.5))), random_params()
    close(torch_trained(scheduled, params), trained("pure", tx, params))


@pytest.mark.parametrize("form", ["pure", "adapter"])
@pytest.mark.parametrize("size", [0.0, 1e25])
def test_an_extreme_direction_gives_a_step_of_the_right_length(form, size):
    tx, params = fo.graft(fo.sgd(1.0), fo.sign_sgd(0.1)), {"w": torch.zeros(4)}
    result = trained(form, tx, params, 1, lambda *_: {"w": torch.full([4], size)})
    close(result["w"], torch.full([4], -0.1 * bool(size)), 1e-6)


def test_directions_may_be_grafted_before_one_rate_and_grafts_may_nest():
    params, lengths = random_params(), fo.graft(fo.scale_by_sign(), fo.scale_by_adam())
    inner = fo.graft(fo.trace(0.9), fo.named("inner", lengths))
    expected = trained("pure", fo.graft(fo.sgd(1.0, momentum=0.9), fo.adam(0.1)), params)
    for form in ("pure", "adapter"):
        close(trained(form, fo.chain(inner, fo.scale_by_learning_rate(0.1)), params), expected)


@pytest.mark.parametrize(
    "inner", [fo.sam(), fo.schedule_free_adamw(), fo.prodigy(), fo.lbfgs(), fo.lookahead(fo.sgd())]
)
def test_what_follows_the_weights_is_refused(inner):
    for pair in ((inner, fo.adam()), (fo.adam(), inner)):
        with pytest.raises(ValueError, match="cannot stand inside graft"):
            fo.graft(*pair)
