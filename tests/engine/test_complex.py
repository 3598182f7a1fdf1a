"""Complex weights are pairs of reals, as in torch."""

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim.testing import check_transformation

from .. import own_rules as own
from ..adapter.test_classes import DENSE, _loaded, _run, optim_db
from ..catalogue import EVERYTHING, NAMES, rules_of, runnable
from ..support import EAGER_FORMS, FORMS, LARGE, Run, close, headline, random_params, same, trained


def complex_params(shapes, dtype=torch.complex128):
    pairs = random_params({name: (*shape, 2) for name, shape in shapes.items()})
    return {name: torch.view_as_complex(x).to(dtype) for name, x in pairs.items()}


PARAMS = complex_params({"0.weight": (5, 3), "0.bias": (5,), "gain": (), "empty": (0, 3)})
PARAMS |= {"1.weight": complex_params({"": (2, 4)})[""].T, **random_params({"real": (3,)})}


def as_real(tree):
    return {k: torch.view_as_real(x).clone() if x.is_complex() else x for k, x in tree.items()}


def gradient(params, t):
    grads = {k: (2 * x + t).sin() + 0.3 * x for k, x in as_real(params).items()}
    return {k: torch.view_as_complex(g) if params[k].is_complex() else g for k, g in grads.items()}


OPTION_SETS = [
    pytest.param(info.optim_cls.__name__, case.kwargs, id=f"{info.optim_cls.__name__}-{i}")
    for info in optim_db
    if info.supports_complex and info.optim_cls.__name__ in DENSE
    for i, case in enumerate(info.optim_inputs_func(device="cpu"))
]


@pytest.mark.parametrize(("name", "options"), OPTION_SETS)
@pytest.mark.usefixtures("float64")
def test_torchs_own_cases_match_and_checkpoints_go_both_ways(name, options):
    def run(cls, steps):
        params = [nn.Parameter(PARAMS[key] / 4) for key in ("0.weight", "real")]
        return _run(lambda params: cls(params, **options), steps, 0, params)

    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    expected = run(theirs, 4)[0]
    close(run(ours, 4)[0], expected, 1e-8)
    for first, second in [(theirs, ours), (ours, theirs)]:
        params, optimizer = run(first, 2)
        close(_run(_loaded(second, optimizer), 2, 2, params)[0], expected, 1e-8)


def _refuses(name):
    return any(
        not (r.elementwise if r.takes_complex is None else r.takes_complex)
        for r in rules_of(runnable(name))
    )


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.sampled(6)
def test_it_keeps_the_contract_or_refuses_by_name(name):
    if _refuses(name):
        with pytest.raises(ValueError, match=r"\w+ has no meaning for the complex parameter '"):
            runnable(name).init(PARAMS)
    else:
        check_transformation(runnable(name), PARAMS, steps=4)


def test_those_that_refuse_are_those_that_go_by_shape_or_order():
    stems = {name.removeprefix("scale_by_") for name in NAMES if _refuses(name)}
    matrices = {"adafactor", "galore", "muon", "muon_with_adamw", "soap"}
    matrices |= {"normuon", "normuon_with_adamw", "row_rms", "psgd_kron", "shampoo"}
    assert stems == matrices | {"adaptive_grad_clip", "centralize", "keep_params_nonnegative"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("separate_kernels")
def test_clip_sam_and_adam_equal_those_of_the_pairs(form):
    params = PARAMS | complex_params({"large": LARGE})
    expected = trained("pure", headline(), as_real(params), 4, gradient)
    run = Run(form, headline(), params).step(gradient, 2).resumed().step(gradient, 2)
    close(as_real(run.params), expected)


@pytest.mark.parametrize("form", EAGER_FORMS[1:])
@pytest.mark.parametrize("tx", [fo.adamw(0.1), fo.compress_state(fo.lamb(0.1), torch.int8)])
@pytest.mark.usefixtures("unpacked")
def test_large_complex64_leaves_keep_exact_state(form, tx):
    params = complex_params({"a": (40, 64), "b": (9, 8)}, torch.complex64)
    params["b"] = params["b"].T
    close(trained(form, tx, params, 3, gradient), trained("pure", tx, params, 3, gradient), 1e-5)
    assert tx.init(params)["exp_avg"]["a"].dtype == torch.complex64


def test_the_gradient_of_torch_func_needs_no_conjugate():
    target, tx = torch.tensor(1 + 2j), fo.sgd(0.5)
    grad = torch.func.grad(lambda z: (z - target).abs().square())(z := torch.tensor(-3 + 1j))
    close(z + tx.update(grad, tx.init(z))[0], target, 1e-6)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_conjugated_gradient_is_read_with_its_sign(form):
    def lazily(params, t):
        return {k: g.conj().resolve_conj().conj() for k, g in gradient(params, t).items()}

    same(*[trained(form, fo.adam(0.1), PARAMS, 2, g) for g in (lazily, gradient)])


def test_masks_go_by_the_complex_shape():
    rows = fo.describe(fo.adamw(mask=fo.min_ndim(2)), PARAMS).rows
    assert [row.name for row in rows if row.decay != "-"] == ["0.weight", "1.weight", "empty"]


def test_evaluation_weights_are_complex():
    tx = fo.schedule_free_adamw(0.1)
    pairs, pure = (Run("pure", tx, w).step(gradient, 3) for w in (as_real(PARAMS), PARAMS))
    expected = fo.eval_params(tx, pairs.state, pairs.params)
    close(as_real(fo.eval_params(tx, pure.state, pure.params)), expected)
    run = Run("adapter", tx, PARAMS).step(gradient, 3)
    run.optimizer.eval()
    close(as_real(run.params), expected)
    run.optimizer.train()
    close(run.params, pure.params)


def test_a_users_rule_must_be_elementwise_or_ask_for_pairs():
    check_transformation(fo.chain(own.soft_momentum(), fo.sgd(0.1)), PARAMS)
    with pytest.raises(ValueError, match="takes_complex = True"):
        own.halved_if_matrix().init(PARAMS)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_what_cannot_be_stepped_is_refused():
    z, tx = PARAMS["0.bias"], fo.sgd()
    with pytest.raises(ValueError, match="complex32 tensor at 'phase'"):
        tx.init({"phase": z.to(torch.complex32)})
    with pytest.raises(ValueError, match="conjugated view"):
        fo.make_step(tx)(z, tx.init(z), z.clone().conj())
    for grads, params in [(z, z.real.clone()), (z.real, z.clone())]:
        with pytest.raises(ValueError, match="Both must be complex"):
            fo.make_step(tx)(grads, tx.init(params), params)
