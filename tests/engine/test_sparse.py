"""Sparse gradients: torch's results, at a cost in the rows that they have."""

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim import optim

from ..adapter.test_classes import _loaded, optim_db
from ..catalogue import NAMES, runnable
from ..support import (
    EAGER_FORMS,
    FORMS,
    LARGE,
    Run,
    TorchDispatchMode,
    cloned,
    close,
    random_params,
    same,
    torch_trained,
    trained,
    wavy,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
PARAMS = random_params({"0.table": (9, 4), "1.table": LARGE, "0.weight": (5, 3), "0.bias": (5,)})


def sparse(params, t):
    """Rows that repeat, one that holds zeros, and now and then none at all."""
    grads = {k: (2 * w + t).sin() for k, w in params.items()}
    rows = torch.tensor([t % 9, 3, (2 * t + 1) % 9, 3, 8] if t != 3 else [], dtype=torch.int64)
    for name in [name for name in grads if "table" in name]:
        values = grads[name][rows] * (rows != 8 * (t % 2))[:, None]
        grads[name] = torch.sparse_coo_tensor(rows[None], values, params[name].shape)
    return grads


def densified(params, t):
    return {name: grad.to_dense() for name, grad in sparse(params, t).items()}


CASES = [
    pytest.param(info.optim_cls.__name__, kwargs, id=f"{info.optim_cls.__name__}-{i}")
    for info in optim_db
    if info.supports_sparse
    for i, kwargs in enumerate(
        [info.metadata_for_sparse[0], *[case.kwargs for case in info.optim_inputs_func("cpu")]]
    )
    if not kwargs.get("weight_decay")  # which torch cannot add to a sparse gradient
]


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("by_element", [False, True])
@pytest.mark.usefixtures("float64")
def test_torchs_own_cases_match_and_its_checkpoints_load(name, options, by_element):
    def run(build, steps, params=None):
        params = params or [nn.Parameter(PARAMS["0.table"].clone())]
        optimizer = build(params)
        for t in steps:
            grad = sparse({"table": params[0].detach()}, t)["table"]
            params[0].grad = grad.to_dense().relu().to_sparse() if by_element else grad
            optimizer.step()
        return params, optimizer

    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    expected = run(lambda params: theirs(params, **options), range(6))[0]
    close(run(lambda params: ours(params, **options), range(6))[0], expected, 1e-8)
    for first, second in [(theirs, ours), (ours, theirs)]:
        params, optimizer = run(lambda params, cls=first: cls(params, **options), range(3))
        close(run(_loaded(second, optimizer), range(3, 6), params)[0], expected, 1e-8)


def table_and_network(table=None):
    parts = {
        "table": (fo.glob("*table"), table or fo.sparse_adam(0.1)),
        "rest": (None, fo.adamw(0.1)),
    }
    return fo.chain(fo.clip_by_global_norm(1.0), fo.partition(parts))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("separate_kernels")
def test_one_optimizer_serves_tables_and_a_network_under_one_clip(form):
    def clip(named):
        norm = torch.cat([p.grad.to_dense().flatten() for p in named.values()]).norm()
        for param in named.values():
            param.grad = param.grad * min(1, 1 / (norm + 1e-6))

    def both(named):
        params = list(named.values())
        return torch.optim.SparseAdam(params[:2], 0.1), torch.optim.AdamW(params[2:], 0.1)

    run = Run(form, table_and_network(), PARAMS).step(sparse, 3).resumed().step(sparse, 3)
    close(run.params, torch_trained(both, PARAMS, 6, sparse, clip))


@pytest.mark.parametrize("name", [name for name in NAMES if "sparse_adam" not in name])
@pytest.mark.sampled(3)
def test_for_any_other_chain_it_is_the_dense_gradient(name):
    params = {key: PARAMS[key] for key in ("0.table", "0.bias")}
    expected = Run("pure", runnable(name), params).step(densified, 4)
    for form in ("pure", "step"):
        run = Run(form, runnable(name), params).step(sparse, 4)
        close((run.params, run.state), (expected.params, expected.state))


@pytest.mark.parametrize(
    "tx",
    [
        fo.apply_if_finite(table_and_network()),
        fo.chain(fo.sam(0.1), fo.track_norms("grad"), table_and_network()),
        fo.chain(fo.masked(fo.ema(0.9), fo.glob("*bias")), fo.sparse_adam(0.1)),
        fo.partition(
            {"a": (fo.glob("*table"), fo.adagrad()), "b": (None, fo.multi_steps(fo.sgd(), 2))}
        ),
        fo.chain(
            fo.sparse_adam(0.1), fo.project(fo.projections.projection_l2_ball, fo.glob("*bias"))
        ),
    ],
)
def test_the_three_ways_agree_among_other_stages(tx):
    def gradient(params, t):
        grads = wavy(params, t) if t == 4 else sparse(params, t)
        return {**grads, list(grads)[t % 4]: None} if t % 2 else grads

    runs = [Run(form, tx, PARAMS).step(gradient, 7) for form in EAGER_FORMS]
    close([run.params for run in runs[1:]], [runs[0].params] * 2)
    close(runs[1].state, runs[0].state)


def test_a_nan_in_a_row_skips_the_whole_step():
    run = Run("adapter", fo.apply_if_finite(table_and_network()), PARAMS)
    run.step(lambda w, t: {**sparse(w, t), "0.table": sparse(w, t)["0.table"] * torch.nan})
    same(run.params, PARAMS)


class Largest(TorchDispatchMode):
    """The most elements in a dense tensor that an operation has made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_rows = "index_copy_" in str(func) or func.is_view
        if isinstance(result, torch.Tensor) and not result.is_sparse and not is_rows:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("form", ["step", "adapter"])
@pytest.mark.parametrize("table", [fo.sparse_adam(), fo.sgd(), fo.adagrad(maximize=True)])
def test_no_operation_touches_the_whole_table(form, table):
    params = {key: w for key, w in PARAMS.items() if key != "0.table"}
    run, grads = Run(form, table_and_network(table), params).step(sparse), sparse(params, 1)
    with Largest() as seen:
        run.step(lambda w, t: grads)
    assert 0 < seen.size < 1000


def test_a_rule_that_reads_the_loss_steps_by_rows_too():
    tx, results = fo.chain(fo.polyak_sgd(), fo.reduce_on_plateau(patience=1)), []
    for gradient in (sparse, densified):
        params, state, step = cloned(PARAMS), tx.init(PARAMS), fo.make_step(tx)
        for t in range(3):
            step(gradient(params, t), state, params, value=1.0)
        results.append(params)
    close(*results)


def test_a_subclass_with_another_formula_does_not_inherit_the_promise():
    class shifted(fo.clip):
        def update_leaf(self, grad, state, param, s):
            return grad + 1, {}

    tx = fo.chain(shifted(1.0), fo.sgd(0.1))
    close(trained("step", tx, PARAMS, 2, sparse), trained("pure", tx, PARAMS, 2, densified))


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    "tx",
    [
        fo.chain(fo.add_decayed_weights(0.1), fo.sparse_adam()),
        fo.compress_state(fo.sparse_adam(), torch.int8),
    ],
)
def test_lazy_adam_refuses_a_stage_that_needs_all_rows(form, tx):
    run = Run(form, tx, PARAMS).step()
    before = cloned(run.params), run.checkpoint()["state"]
    with pytest.raises(
        ValueError, match=r"'\d\.table'.*(add_decayed_weights|compressed).*all rows"
    ):
        run.step(sparse)
    same((run.params, run.checkpoint()["state"]), before)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_tables_of_other_dtypes(form, dtype):
    params = {"table": (PARAMS["0.table"] * (1 + 2j if dtype.is_complex else 1)).to(dtype) / 4}
    close(
        *[trained(form, fo.adagrad(0.1), params, 3, g) for g in (sparse, densified)],
        2**-7 if dtype.itemsize == 2 else 1e-9,
    )


def test_the_pure_update_is_sparse_and_needs_no_params():
    tx, grads = fo.sparse_adam(), sparse(PARAMS, 0)
    updates, state = tx.update(grads, tx.init(PARAMS))
    assert updates["1.table"].is_sparse and state["exp_avg"]["1.table"].any(1).sum() == 3
    close(fo.global_norm(grads), fo.global_norm(densified(PARAMS, 0)))


@pytest.mark.parametrize("how", ["in backward", "SAM with a scaler"])
def test_a_real_embedding_trains_as_a_dense_one(how):
    def run(is_sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=is_sparse), nn.Linear(4, 1))
        with_sam = "SAM" in how
        tx = fo.chain(fo.sam() if with_sam else fo.identity(), fo.adagrad(0.1))
        optimizer = fo.Optimizer(model, tx, step_in_backward=not with_sam)
        updater = fo.Updater(
            model, optimizer, grad_scaler=torch.amp.GradScaler("cpu", enabled=with_sam)
        )
        for t in range(3):
            updater.apply(lambda t=t: model(torch.tensor([t, 5, 5])).square().mean())
        return cloned(list(model.parameters()))

    close(run(True), run(False), 1e-6)
