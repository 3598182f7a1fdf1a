"""The native step against the pure update, and its conduct towards memory, threads and signals."""

import copy
import math
import os
import pickle
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim._engine import compiler
from functorch_optim._native import jit, launch, platform, program

from ..catalogue import covering, rules_of, runnable
from ..support import Run, close, headline, random_params, same, sometimes_absent, trained

pytestmark = pytest.mark.skipif(platform.target() is None, reason="needs the native step")
# They lie around a vector, a row, a tile and a chunk.
LENGTHS = [0, 1, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 1023, 1024, 1089, launch.CHUNK + 1]
GUARD = 96
SIX_BYTES = fo.chain(fo.compress_state(fo.adamw(0.1), torch.int8), fo.stochastic_rounding())
WATCHED = fo.skip_spikes(
    fo.chain(
        fo.track_norms("grad"), fo.clip_by_global_norm(1.0), fo.adamw(), fo.track_norms("step")
    )
)


class Guarded:
    """Copies of tensors at odd offsets, each between values that a stray access would show."""

    def __init__(self):
        self._borders = []

    def __call__(self, x):
        filler = math.nan if x.is_floating_point() else 85
        memory = torch.full((x.numel() + 2 * GUARD + 1,), filler, dtype=x.dtype)
        inside = memory[GUARD + 1 : GUARD + 1 + x.numel()]
        for border in (memory[: GUARD + 1], memory[GUARD + 1 + x.numel() :]):
            self._borders.append((border, border.clone()))
        return inside.view(x.shape).copy_(x)

    def check(self):
        for border, before in self._borders:
            assert border.view(torch.int8).equal(before.view(torch.int8))


def _between_guards(tx, params, steps):
    guarded = Guarded()
    run = Run("step", tx, params)
    run.params = {name: guarded(w) for name, w in params.items()}
    run.state = fo.tree.map(guarded, run.state)

    def gradient(weights, t):
        return {
            name: g if g is None else guarded(g) for name, g in sometimes_absent(weights, t).items()
        }

    run.step(gradient, steps)
    guarded.check()
    return run


@pytest.fixture
def launches(monkeypatch):
    """For each native call, the number of passes over a bundle that it makes."""
    counts = []
    run = program.Program.run

    def counted(self):
        counts.append(sum(each.source is launch._launcher() for each in self._instructions))
        run(self)

    monkeypatch.setattr(program.Program, "run", counted)
    return counts


@pytest.mark.parametrize("name", covering())
@pytest.mark.sampled(3)
def test_each_rule_equals_the_pure_update_at_every_length_and_stays_in_its_memory(name):
    tx = runnable(name)
    if not all(rule.elementwise for rule in rules_of(tx)):
        pytest.skip("It needs whole leaves.")
    params = random_params({f"{i}.weight": (1, length) for i, length in enumerate(LENGTHS)})
    expected = Run("pure", tx, params).step(sometimes_absent, 3)
    run = _between_guards(tx, params, 3)
    close((run.params, run.state), (expected.params, expected.state))


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("state", [torch.int8, torch.bfloat16])
def test_compressed_state_and_rounding_have_the_bits_of_the_pure_update(weights, state):
    tx = fo.chain(fo.compress_state(fo.sgd(0.125, momentum=0.5), state), fo.stochastic_rounding())
    params = random_params({f"w{i}": (length,) for i, length in enumerate(LENGTHS)}, weights)
    expected = Run("pure", tx, params).step(sometimes_absent, 4)
    run = _between_guards(tx, params, 4)
    same((run.params, run.state), (expected.params, expected.state))


def _result(tx, dtype=torch.float32):
    params = random_params({"a": (300, 701), "b": (3,), "c": (70_000,)}, dtype)
    grads = random_params({name: w.shape for name, w in params.items()}, dtype, seed=1)
    run = Run("step", tx, params).step(lambda w, t: grads, 2)
    return run.params, run.state


CHAINS = {"watched": (WATCHED,), "lamb": (fo.lamb(0.1),), "six bytes": (SIX_BYTES, torch.bfloat16)}


@pytest.mark.parametrize("name", CHAINS)
def test_no_bit_depends_on_the_threads_or_on_the_width_of_the_vectors(name, monkeypatch):
    expected = _result(*CHAINS[name])
    try:
        for threads in (2, 5):
            torch.set_num_threads(threads)
            same(_result(*CHAINS[name]), expected)
    finally:
        torch.set_num_threads(1)
    here = platform.target()
    for target in (platform.TARGETS["AVX2"], here._replace(width=32), here._replace(width=8)):
        monkeypatch.setattr(platform, "target", lambda target=target: target)
        same(_result(*CHAINS[name]), expected)


def test_the_code_builds_for_avx512(monkeypatch):
    sources = []
    addresses_of = launch.addresses_of
    monkeypatch.setattr(launch, "addresses_of", lambda x: sources.extend(x) or addresses_of(x))
    _result(SIX_BYTES, torch.bfloat16)
    assert "zmm" in jit.machine_for(platform.TARGETS["AVX512"]).emit_assembly(
        jit.module_of(sources)
    )


@pytest.mark.parametrize("form", ["step", "adapter"])
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (fo.adamw(fo.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)), [1]),
        (fo.lamb(0.1), [2]),
        (fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), fo.nadam())), [2]),
        (WATCHED, [2]),
        (fo.chain(fo.track_norms("grad"), fo.adamw(), fo.track_norms("step")), [1]),
        (fo.chain(fo.clip_by_global_norm(1.0), fo.sam(), fo.adamw()), [2, 2]),
        (SIX_BYTES, [1]),
        (fo.monitor(fo.chain(fo.clip_by_global_norm(1.0), fo.adamw()), 2), [2]),
    ],
    ids=[
        "adamw",
        "lamb",
        "gate and clip",
        "watched",
        "only watched",
        "sam",
        "six bytes",
        "monitor",
    ],
)
def test_a_step_is_one_call_with_as_few_passes_as_its_sums_allow(tx, expected, form, launches):
    params = random_params({"a": (70, 3), "b": (9, 9)})
    run = Run(form, tx, params).step(times=2)
    assert launches == 2 * expected
    pure = Run("pure", tx, params).step(times=2)
    close(run.params, pure.params)
    close({key: run.metrics()[key] for key in pure.metrics()}, pure.metrics())


@pytest.mark.parametrize("form", ["step", pytest.param("compiled step", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("unpacked")
def test_a_watched_run_has_the_pure_metrics_on_skipped_steps_too(form):
    def gradient(params, t):
        scale = [1, 1, 1e4, math.nan, 1][t]
        return {k: g if g is None else g * scale for k, g in sometimes_absent(params, t).items()}

    runs = [Run(way, WATCHED, random_params()) for way in (form, "pure")]
    for _ in range(5):
        found, expected = ((run.step(gradient).params, run.metrics()) for run in runs)
        torch.testing.assert_close(found, expected, equal_nan=True)
    assert runs[0].metrics()["skipped_steps"] == 2


@fo.traceable
class with_erfinv(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad.tanh().erfinv(), {}


def test_what_it_lacks_takes_torchs_operations_and_describe_says_so(launches):
    tx = fo.chain(with_erfinv(), fo.adam(0.1))
    params = random_params()
    close(trained("step", tx, params), trained("pure", tx, params))
    shown = str(fo.describe(tx, params))
    assert launches and "no native code for aten.erfinv.default" in shown
    assert "scale_by_adam: fused (is elementwise)\n  the native step" in shown

    with_gaps = {"w": torch.ones(4, 6)[:, ::2]}
    assert "no native code for this order in memory" in str(fo.describe(fo.adam(), with_gaps))


@pytest.mark.as_shipped
def test_compile_changes_nothing_for_elementwise_rules(monkeypatch, launches):
    monkeypatch.setattr(compiler, "inductor", None)
    params = random_params()
    same(trained("compiled adapter", headline(), params), trained("adapter", headline(), params))
    assert len(launches) == 24


@pytest.mark.parametrize("freed", ["weight", "gradient"])
def test_memory_that_was_freed_is_never_touched(freed):
    weight = nn.Parameter(torch.ones(99))
    weight.grad = torch.ones(200)[100:199]
    optimizer = fo.Optimizer([weight], fo.adam())
    optimizer.step()
    (weight if freed == "weight" else weight.grad).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        optimizer.step()


def _stepped_optimizer():
    weight = nn.Parameter(torch.ones(100_000))
    weight.grad = torch.ones(100_000)
    optimizer = fo.Optimizer([weight], fo.sgd(0.25, momentum=1.0))
    optimizer.step()
    return weight, optimizer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_its_own_memory(duplicate):
    weight, optimizer = _stepped_optimizer()
    twin, twin_optimizer = duplicate((weight, optimizer))
    twin.grad = torch.ones(100_000)
    twin_optimizer.step()
    assert (weight == 0.75).all() and (twin == 0.25).all()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_goes_on_with_its_own_weights():
    weight, optimizer = _stepped_optimizer()
    if not (child := os.fork()):
        try:
            optimizer.step()
        finally:
            os._exit(0 if (weight == 0.25).all() else 1)
    assert os.waitpid(child, 0)[1] == 0 and (weight == 0.75).all()


def test_ctrl_c_leaves_only_whole_steps():
    weights = [nn.Parameter(torch.zeros(500_000)) for _ in range(4)]
    for weight in weights:
        weight.grad = torch.ones(500_000)
    optimizer = fo.Optimizer(weights, fo.adam(1.0, betas=(0.0, 0.0), eps=0.0))
    optimizer.step()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while True:
                optimizer.step()
    finally:
        signal.signal(signal.SIGALRM, before)
    optimizer.step()
    assert all((weight == -optimizer.state[weight]["step"]).all() for weight in weights)


def test_compiling_the_step_from_outside_points_to_the_option():
    weight, optimizer = _stepped_optimizer()
    with pytest.warns(UserWarning, match="compile=True"):
        torch.compile(optimizer.step, backend="eager")()
    assert (weight == 0.25).all()


WITHOUT_TOOLS = """
import sys
if sys.argv[1] == "llvmlite":
    sys.modules["llvmlite"] = None
import torch, functorch_optim as fo
tx, w = fo.nadam(0.5, eps=0.0), torch.ones(2)
expected = w + tx.update(w, tx.init(w), w)[0]
fo.make_step(tx)(w.clone(), tx.init(w), w)
assert torch.allclose(w, expected)
print(fo.describe(tx, w))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "path"), [("compiler", "the native step: "), ("llvmlite", "needs llvmlite")]
)
def test_it_needs_no_compiler_and_the_library_needs_no_llvmlite(missing, path):
    command = [sys.executable, "-c", WITHOUT_TOOLS, missing]
    assert path in subprocess.check_output(command, env={**os.environ, "PATH": ""}, text=True)
