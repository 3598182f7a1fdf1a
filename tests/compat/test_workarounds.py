"""Pins what each workaround assumes of torch or of Python."""

import pickle
import pickletools
import uuid

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import functorch_optim as fo
from functorch_optim._adapter.dummy_step import is_dummy_step
from functorch_optim._compat.inductor import computed_once
from functorch_optim._compat.stacks import past_vmap
from functorch_optim._engine.backends.compiled import compiled_kernel

from ..catalogue import EVERYTHING, runnable
from ..released.cases import CHAINS
from ..support import Run, close, network, random_params, same


def test_the_distributed_checkpoints_first_step_has_zero_rates_and_gradients():
    model, seen = network(), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(
        lambda o, *_: seen.append(is_dummy_step(o.param_groups, pipeline=None, is_new=not o.state))
    )
    get_optimizer_state_dict(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.0
    model(torch.ones(4).double()).sum().backward()
    optimizer.step()
    assert seen == [True, False]


@pytest.mark.slow
def test_compiled_a_rows_arithmetic_leaves_the_loop_over_its_elements():
    def code(kept):
        function = torch.compile(lambda x, rows: x * kept(1 / rows), dynamic=False)
        return run_and_get_code(function, torch.ones(32, 64), torch.ones(32, 1))[1][0]

    stored = "empty_strided_cpu((32, 1)"
    assert stored in code(computed_once) and stored not in code(lambda rows: rows)


@pytest.mark.slow
def test_compiled_code_is_not_taken_from_the_cache_of_a_processor_with_other_vectors(monkeypatch):
    def hits(vectors):
        monkeypatch.setattr("functorch_optim._compat.inductor._VECTORS", vectors)
        compiled_kernel.cache_clear()
        before, w = counters["inductor"]["fxgraph_cache_hit"], torch.ones(40)
        fo.make_step(tx := fo.sgd(0.5), compile=True)(torch.ones(40), tx.init(w), w)
        return counters["inductor"]["fxgraph_cache_hit"] - before

    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        assert list(map(hits, ["AVX512", "AVX2", "AVX512"])) == [0, 0, 1]


def _step_of_an_iteration(x):
    return (torch.addmm if x.ndim == 2 else torch.baddbmm)(x, x, x, beta=0.3, alpha=-1.7)


@torch.no_grad()
def test_past_vmap_a_product_is_added_with_one_rounding():
    stack = torch.randn(4, 8, 8).bfloat16()
    expected = _step_of_an_iteration(stack)
    same(torch.vmap(lambda x: past_vmap(_step_of_an_iteration, x))(stack), expected)
    assert not torch.vmap(_step_of_an_iteration)(stack).equal(expected)


@torch.no_grad()
@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_past_vmap_changes_no_derivative(jacobian):
    x = torch.randn(3, 3).double()
    found = jacobian(lambda x: past_vmap(_step_of_an_iteration, x))(x)
    close(found, jacobian(_step_of_an_iteration)(x))


def _modules_in(value):
    texts = [arg for _, arg, _ in pickletools.genops(pickle.dumps(value)) if isinstance(arg, str)]
    return {text for text in texts if text.startswith("functorch_optim")}


def test_pickles_name_public_modules_only():
    model, params = network(), random_params({"0.weight": (3, 2), "0.bias": (3,)})
    chains = [*CHAINS.values(), *map(runnable, EVERYTHING)]
    stepped = Run("adapter", fo.chain(fo.gsam(), fo.adan(0.1)), params).step()
    updater = fo.Updater(model, torch.optim.SGD(model.parameters()), "agc", 1.0, sam=fo.sam())
    saved = [chains, stepped.optimizer, fo.make_step(chains[0]), updater]
    assert _modules_in(saved) == {
        f"functorch_optim{own}" for own in ("", ".pinned", ".projections")
    }
