"""torch's fused kernels in the place of a chain's last stages."""

import pytest
import torch

import functorch_optim as fo
from functorch_optim._engine.backends import torch_fused

from ..support import Operations, Run, cloned, close, random_params, same, sometimes_absent, wavy

RAMP = fo.linear_schedule(0.1, 0.01, 5)
CLIP, MATRICES = fo.clip_by_global_norm(0.5), fo.min_ndim(2)
RATE = fo.scale_by_learning_rate(0.1)
GROUPS = {"matrices": fo.Group(MATRICES, lr=fo.times(2), betas=(0.5, 0.9), amsgrad=True)}


class own_adam(fo.scale_by_adam):
    def update_leaf(self, grad, state, param, s):
        update, new = super().update_leaf(grad, state, param, s)
        return update * 2, new


own_adam.__name__ = "scale_by_adam"


@fo.traceable
class two_in_three(fo.Gate):
    gate_clock = "open_steps"
    tree_scalars = {"calls": 0}

    def scalars(self, s):
        return {"open": s.calls % 3 != 1, "calls": s.calls + 1}


def now_and_then(*stages):
    return fo.gated(fo.chain(*stages), two_in_three())


CHAINS = {
    "adamw": (fo.chain(CLIP, fo.adamw(RAMP, weight_decay=0.1, mask=MATRICES)), {"adamw", "adam"}),
    "coupled decay": (fo.adam(RAMP, weight_decay=0.1, maximize=True), {"adam"}),
    "both decays": (
        fo.chain(fo.named("l2", fo.add_decayed_weights(0.3)), fo.adamw(0.1, maximize=True)),
        {"adamw"},
    ),
    "groups": (fo.with_groups(fo.adamw(RAMP), GROUPS), {"adamw"}),
    "a named chain": (fo.named("inner", fo.adam(torch.tensor(0.1))), {"adam"}),
    "a tensor as beta": (fo.adam(0.1, betas=(torch.tensor(0.5), lambda t: 0.9)), {"adam"}),
    "a scheduled beta": (fo.adam(0.1, betas=(RAMP, 0.9)), {"adam"}),
    "state before it": (fo.chain(fo.ema(0.5), fo.clip(0.3), fo.adam(0.1)), {"adam"}),
    "whole leaves before it": (fo.chain(fo.adaptive_grad_clip(0.1), fo.sgd(0.1)), {"sgd"}),
    "a user's rule before it": (fo.chain(fo.named("own", own_adam()), fo.adam(0.1)), {"adam"}),
    "sgd": (fo.sgd(RAMP, weight_decay=0.1, maximize=True), {"sgd"}),
    "momentum": (fo.sgd(RAMP, momentum=0.9, weight_decay=0.1), {"sgd"}),
    "nesterov": (fo.chain(CLIP, fo.sgd(0.1, momentum=0.9, nesterov=True)), {"sgd"}),
    "adagrad": (
        fo.adagrad(RAMP, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.2),
        {"adagrad"},
    ),
    "a gate": (now_and_then(CLIP, fo.adam(0.1)), {"adam"}),
    "state behind the gate": (now_and_then(fo.ema(0.5), fo.sgd(0.1, momentum=0.9)), {"sgd"}),
    "two gates": (now_and_then(fo.apply_if_finite(fo.adagrad(0.1))), {"adagrad"}),
    # These look like one of the kernels, and are not.
    "dampening": (fo.sgd(0.1, momentum=0.9, dampening=0.5), set()),
    "a momentum that is 0 for now": (fo.sgd(0.1, momentum=torch.tensor(0.0)), set()),
    "raw_eps": (fo.adam(0.1, eps=0.1, raw_eps=True), set()),
    "decay after momentum": (fo.chain(fo.trace(0.9), fo.add_decayed_weights(0.1), RATE), set()),
    "a scheduled momentum": (fo.sgd(0.1, momentum=RAMP), set()),
    "a gate that ends early": (fo.chain(now_and_then(fo.scale_by_adam()), RATE), set()),
    "accumulation": (fo.multi_steps(fo.adam(0.1), 2), set()),
    "a subclass": (fo.chain(own_adam(), RATE), set()),
    "nadam": (fo.nadam(0.1), set()),
}


@pytest.fixture
def kernels(monkeypatch, without_native):
    used, fused_step = set(), torch_fused.fused_step
    monkeypatch.setattr(
        torch_fused, "fused_step", lambda name, *a, **k: used.add(name) or fused_step(name, *a, **k)
    )
    return used


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.usefixtures("unpacked")
def test_it_gives_the_pure_update_with_the_kernel_that_fits(name, kernels):
    tx, expected = CHAINS[name]
    params = random_params({"a": (40, 33), "b": (5,), "c": (), "d": (0, 3), "e": (2, 7)})
    params["e"] = params["e"].T
    pure = Run("pure", tx, params).step(sometimes_absent, 8)
    run = Run("step", tx, params).step(sometimes_absent, 8)
    close((run.params, run.state), (pure.params, pure.state))
    close(Run("adapter", tx, params).step(sometimes_absent, 8).params, pure.params)
    assert kernels == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["adamw", "coupled decay", "momentum", "nesterov", "adagrad"])
def test_the_gradients_stay_as_they_are(name, dtype, kernels):
    params = random_params({"a": (40, 33), "b": (5,)}, dtype)
    grads = wavy(params, 0)
    before = cloned(grads)
    runs = [
        Run(form, CHAINS[name][0], params).step(lambda w, t: grads) for form in ("adapter", "pure")
    ]
    same(grads, before)
    torch.testing.assert_close(runs[0].params, runs[1].params)
    assert kernels


def test_a_scheduler_may_change_every_number_at_every_step(kernels):
    params, results = random_params(), []
    for build in (lambda p: fo.Optimizer(p, fo.adamw()), torch.optim.AdamW):
        own = [torch.nn.Parameter(w) for w in cloned(params).values()]
        optimizer = build(own)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
        for t in range(8):
            optimizer.param_groups[0].update(eps=0.01 * t + 1e-8, weight_decay=0.1 * (t % 3))
            for w in own:
                w.grad = torch.sin(w.detach() + t)
            optimizer.step()
            scheduler.step()
        results.append(own)
    close(*results)
    assert kernels == {"adam", "adamw"}


@pytest.mark.parametrize("gate", [fo.apply_if_finite, fo.skip_spikes])
def test_a_closed_gate_costs_no_operation_on_each_tensor(gate, kernels):
    def gradient(params, t):
        return {name: grad / (t != 1) for name, grad in wavy(params, t).items()}

    def operations(tx, count):
        params = random_params({f"w{i}": (4,) for i in range(count)})
        close(*[Run(form, tx, params).step(gradient, 3).params for form in ("step", "pure")])
        run = Run("step", tx, params).step(times=2)
        with Operations() as seen:
            run.step(lambda *_: params)
        return seen.names

    tx = gate(fo.chain(CLIP, fo.adamw(0.1)))
    assert len(operations(tx, 12)) == len(operations(tx, 2))
    assert kernels == {"adamw"}
