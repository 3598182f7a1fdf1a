"""Small updates to half-precision weights: at random, or with a remainder that rules see."""

import dataclasses

import pytest
import torch

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from ..support import EAGER_FORMS, FORMS, Run, close, random_params, same, torch_trained, trained
from ..wrappers.test_compress_state import of_any_layout

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def rounded(weights, update, **options):
    tx = fo.stochastic_rounding(**options)
    return fo.apply_updates(weights, tx.update(update, tx.init(weights), weights)[0])


def ones(params, t):
    return {name: torch.ones_like(w) for name, w in params.items()}


@halves
@pytest.mark.parametrize("start", [1.0, -1.0, 0.0, 3e-6, -700.0, 1.99])
@pytest.mark.parametrize("share", [0.01, -0.3, 0.9])
def test_it_takes_one_of_the_two_neighbours_without_bias(dtype, start, share):
    weights = torch.full((100_000,), start, dtype=dtype)
    neighbour = torch.nextafter(weights[0], torch.tensor(share * torch.inf, dtype=dtype))
    spacing = abs(float(neighbour) - float(weights[0]))
    new = rounded(weights, torch.full((100_000,), share * spacing))
    moved = (new.double() - weights.double()) / spacing
    assert set(moved.abs().tolist()) == {0, 1}
    assert float(moved.mean()) == pytest.approx(share, abs=5 * (abs(share) / 100_000) ** 0.5)


@halves
def test_every_weight_stays_under_a_zero_update(dtype):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weights = weights[weights.isfinite() & ((weights.abs() > 1e-33) | (weights == 0))]
    same(rounded(weights, torch.zeros(len(weights))), weights)
    faults = torch.tensor([torch.inf, -torch.inf, torch.nan])
    same(rounded(torch.ones(3, dtype=dtype), faults), faults.to(dtype))


def test_the_bits_depend_on_seed_step_and_leaf_and_not_on_torchs_generator():
    params = {name: torch.ones(500, dtype=torch.bfloat16) for name in "ab"}

    def run(seed=0):
        return Run("step", fo.chain(fo.sgd(2.0**-9), fo.stochastic_rounding(seed)), params)

    before = torch.get_rng_state()
    first = run().step(ones).params
    assert torch.get_rng_state().equal(before)
    torch.manual_seed(1)
    same(run().step(ones).params, first)
    assert not first["a"].equal(first["b"]) and not first["a"].equal(run(1).step(ones).params["a"])
    assert len(run().step(ones, 2).params["a"].unique()) == 3


@halves
@pytest.mark.usefixtures("unpacked")
def test_the_three_ways_agree_bit_for_bit_in_any_layout(dtype):
    tx = fo.chain(fo.sgd(2.0**-10), fo.stochastic_rounding(mask=~fo.glob("f")))
    params = of_any_layout(dtype)
    expected = trained("pure", tx, {name: w.contiguous() for name, w in params.items()}, 3, ones)
    for form in EAGER_FORMS:
        same(Run(form, tx, params).step(ones).resumed().step(ones, 2).params, expected)


def test_it_keeps_no_tensor_and_leaves_wide_weights_alone():
    params, tx = random_params(dtype=torch.float32), fo.stochastic_rounding()
    assert list(tx.init(params)) == ["count"]
    same(tx.update(params, tx.init(params), params)[0], params)


def test_a_derivative_passes_through():
    weights = torch.ones(5, dtype=torch.bfloat16)
    found = torch.func.grad(lambda u: rounded(weights, u).float().sum())(torch.full((5,), 1e-4))
    same(found, torch.ones(5))


@pytest.mark.parametrize("later", [fo.scale(0.5), fo.average_weights()])
def test_it_must_end_its_chain(later):
    with pytest.raises(ValueError, match="Move stochastic_rounding to the end"):
        fo.chain(fo.sgd(0.1), fo.stochastic_rounding(), later)


def test_the_rate_that_the_adapter_adds_stands_before_each_parts_rounding():
    def part(name):
        step = fo.named(name, fo.chain(fo.scale_by_adam(), fo.scale(-1.0)))
        return fo.glob(name), fo.chain(step, fo.stochastic_rounding())

    params = {name: torch.zeros(3) for name in "ab"}
    run = Run("adapter", fo.partition({name: part(name) for name in params}), params)
    for group in run.optimizer.param_groups:
        group["lr"] = 0.25
    close(run.step(ones).params, {name: torch.full((3,), -0.25) for name in params}, 1e-6)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("rounding", [fo.compensate_rounding(), fo.stochastic_rounding()])
def test_prodigy_raises_its_rate_as_in_float32(form, rounding):
    def rate(tx, dtype):
        run = Run(form, tx, {"w": torch.ones(1, dtype=dtype)}).step(ones, 21)
        return float(run.metrics()["estim_lr"])

    expected = rate(fo.prodigy(), torch.float32)
    assert expected > 1e-3
    assert rate(fo.chain(fo.prodigy(), rounding), torch.bfloat16) == pytest.approx(
        expected, rel=0.1
    )


@fo.traceable
@dataclasses.dataclass(frozen=True)
class by_distance(fo.Rule):
    """It measures how far each leaf has come, and draws noise by the public means."""

    elementwise: bool = True
    sums, sums_per_leaf, needs_uniform, anchor_keys = ("far",), True, True, ("origin",)

    def init_leaf(self, param):
        return {"origin": param}

    def measure(self, grad, state, param, s):
        return ((param - state["origin"]).abs(),)

    def update_leaf(self, grad, state, param, s):
        return grad * (1 + s.uniform) * (1 + (s.far * 10).tanh()), {}


READERS = {
    "lookahead": fo.lookahead(fo.sgd(1e-4), 3),
    "schedule_free": fo.schedule_free_adamw(1e-4),
    "average": fo.chain(fo.sgd(1e-4), fo.average_weights(0.5)),
    "asgd": fo.asgd(1e-4, t0=2),
    "own": fo.chain(by_distance(), fo.sgd(1e-4)),
    "own, whole": fo.chain(by_distance(False), fo.sgd(1e-4)),
}


@pytest.mark.parametrize("form", EAGER_FORMS[:2])
@pytest.mark.parametrize("name", READERS)
def test_with_a_remainder_rules_see_what_they_would_in_float32(form, name):
    params = {"w": torch.linspace(1, 2, 70).bfloat16()}
    wide = Run(form, READERS[name], {"w": params["w"].float()}).step(ones, 20)
    half = Run(form, fo.chain(READERS[name], fo.compensate_rounding()), params).step(ones, 20)
    close(half.params["w"] + half.state.pop("compensation")["w"], wide.params["w"], 2e-6)
    close(half.state, wide.state, 2e-6)


@pytest.mark.parametrize("form", EAGER_FORMS[:2])
@pytest.mark.parametrize("elementwise", [True, False])
def test_an_anchor_moves_with_the_rounding_whatever_runs_in_between(form, elementwise):
    through = fo.GradientTransformation(lambda params: (), lambda updates, state: (updates, state))
    inner = fo.chain(by_distance(elementwise), through, fo.clip_by_block_rms(9.0), fo.sgd(1e-4))
    params = {"w": torch.linspace(1, 2, 70).bfloat16()}
    wide = Run(form, inner, {"w": params["w"].float()}).step(ones, 20)
    half = Run(form, fo.chain(inner, fo.stochastic_rounding()), params).step(ones, 20)
    assert not half.params["w"].equal(params["w"])
    close(*[run.params["w"] - run.state["origin"]["w"] for run in (half, wide)], 5e-6)


@pytest.mark.usefixtures("unpacked")
def test_a_users_rule_that_draws_is_fused_and_keeps_the_contract():
    tx = fo.chain(by_distance(), fo.sgd(0.01))
    assert "by_distance: fused (is elementwise)" in fo.describe(tx, of_any_layout()).ways
    check_transformation(tx, of_any_layout(), steps=4)


@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_an_anchor_and_a_remainder_when_compiled():
    params = {"w": torch.ones(70, dtype=torch.bfloat16)}
    for rounding in (fo.compensate_rounding(), fo.stochastic_rounding()):
        tx = fo.chain(by_distance(), fo.sgd(1e-3), rounding)
        runs = [Run(form, tx, params).step(ones, 5) for form in ("compiled step", "pure")]
        close(*[(run.params, run.state) for run in runs], 1e-5)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("rounding", [fo.stochastic_rounding, fo.compensate_rounding])
@halves
def test_an_infinite_weight_stays_so(form, rounding, dtype):
    params = {"masked": torch.tensor([-torch.inf, torch.inf, 1.0], dtype=dtype)}
    tx = fo.chain(fo.sgd(0.25), rounding())
    end = trained(form, tx, params, 2, lambda params, t: {"masked": torch.ones(3, dtype=dtype)})
    assert end["masked"].tolist() == [-torch.inf, torch.inf, 0.5]


IN_A_BYTE = fo.compensate_rounding(dtype=torch.int8)


def _with_remainder(run):
    """The weights that the codes stand for, with each spacing taken from the next value up."""
    w, (entry,) = run.params["w"], run.optimizer.state.values()
    assert entry["remainder"].dtype == torch.int8
    spacing = w.abs().nextafter(torch.tensor(torch.inf).to(w)).double() - w.abs().double()
    return w.double() + entry["remainder"] * spacing / 254, spacing


@halves
def test_a_remainder_in_a_byte_holds_the_exact_sum_to_one_code(dtype):
    params = {"w": (torch.randn(5000) * torch.logspace(-3, 2, 5000)).to(dtype)}
    run, exact = Run("adapter", fo.chain(fo.sgd(1.0), IN_A_BYTE), params), params["w"].double()
    for size in (1e-4, 1e-2, 0.3):
        grad = (torch.randn(5000) * size * params["w"]).to(dtype)
        held, spacing = _with_remainder(run.step(lambda *_, grad=grad: {"w": grad}))
        assert ((held - (exact - grad)).abs() <= 1.02 * spacing / 254).all()
        exact = held


def test_updates_below_one_code_still_add_up():
    run = Run("adapter", fo.chain(fo.sgd(1e-6), IN_A_BYTE), {"w": torch.ones(20_000).bfloat16()})
    assert (1 - _with_remainder(run.step(ones, 50))[0].mean()) == pytest.approx(5e-5, rel=0.03)


@pytest.mark.parametrize("form", FORMS[:-1])
def test_with_a_remainder_in_a_byte_bf16_weights_follow_float32(form):
    params = {"w": torch.linspace(1, 2, 200).bfloat16()}
    expected = torch_trained(
        lambda x: torch.optim.Adam(x.values()), {"w": params["w"].float()}, 20, ones
    )
    run = Run(form, fo.chain(fo.adam(), IN_A_BYTE), params).step(ones, 10).resumed().step(ones, 10)
    assert (run.params["w"] - expected["w"]).abs().max() < 0.55 * 2**-7


def test_a_remainder_in_a_byte_keeps_the_contract_and_an_infinite_weight():
    tx = fo.chain(fo.compress_state(fo.adamw(0.01), torch.int8), IN_A_BYTE)
    check_transformation(tx, random_params(dtype=torch.bfloat16))
    params = {"w": torch.tensor([torch.inf, -torch.inf, 0.0]).bfloat16()}
    result = trained("step", fo.chain(fo.sgd(1.0), IN_A_BYTE), params, 2, ones)
    same(result["w"], params["w"] - 2)


def test_a_remainder_of_another_dtype_is_refused():
    with pytest.raises(ValueError, match=r"torch\.float32 or torch\.int8"):
        fo.compensate_rounding(dtype=torch.int16)
