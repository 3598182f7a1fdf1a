"""Any number of a built-in chain may be a tensor, and a derivative by it is whole or is refused."""

import inspect

import pytest
import torch

import functorch_optim as fo
from functorch_optim._precision.random_bits import seeded_stream, stream_of
from functorch_optim.testing import check_transformation

from ..catalogue import EVERYTHING, build, runnable
from ..support import Run, close, random_params, same

PARAMS = random_params({"0.weight": (3, 3), "0.bias": (3,)})


def loss(params):
    leaves = [w.double() for w in params.values()]
    return sum((w - 0.3).cosh().sum() + (w * 2).sin().sum() + w.mean() ** 2 for w in leaves)


def final_loss(tx, params=PARAMS, steps=4):
    state = tx.init(params)
    takes_examples = "private" in repr(tx)
    for _ in range(steps):
        grads = torch.func.grad(loss)(params)
        if takes_examples:
            grads = {name: torch.stack([g, g / 9]) for name, g in grads.items()}
        updates, state = tx.update(grads, state, params, value_fn=loss)
        params = fo.apply_updates(params, updates)
    return loss(params)


def numbers_of(name):
    """The arguments that hold one real number in the catalogue's chain."""
    tx = build(name)
    for key, parameter in inspect.signature(getattr(fo, name)).parameters.items():
        value = getattr(tx, key, parameter.default)
        if type(value) is float and abs(value) < torch.inf:
            yield name, key, value


NUMBERS = [case for name in EVERYTHING for case in numbers_of(name)]
NUMBERS += [("skip_spikes", "threshold", 1.01), ("scale_by_prodigy", "beta3", 0.9)]
NUMBERS += [("scale_by_zoom_linesearch", "max_learning_rate", 2.0)]
NUMBERS += [("differentially_private_aggregate", "batch_size", 3.0)]


@pytest.mark.parametrize(("name", "key", "value"), NUMBERS)
@pytest.mark.sampled(6)
def test_each_number_may_be_a_tensor_also_under_vmap(name, key, value):
    def result(number):
        return final_loss(runnable(name, **{key: number}), steps=2)

    # A plain 0 switches some stages off, and the smallest number does not.
    expected = result(value or (1e-300 if key in ("momentum", "weight_decay") else 0.0))
    tensor = torch.tensor(value, dtype=torch.float64)
    close(result(tensor), expected)
    close(torch.func.vmap(result)(tensor[None]), expected[None])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("adagrad", "initial_accumulator_value", 3.0),
        ("scale_by_yogi", "initial_accumulator_value", 3.0),
        ("prodigy", "estim_lr0", 0.1),
        ("psgd_kron", "precond_init_scale", 0.1),
        ("dpsgd", "l2_norm_clip", 1.0),
        ("dpsgd", "noise_multiplier", 0.5),
        ("scale_by_backtracking_linesearch", "increase_factor", 0.9**-1),
    ],
)
def test_a_derivative_reaches_an_option_and_a_step_in_place_takes_its_tensor(name, key, value):
    extra = {"max_learning_rate": 9.0} if "linesearch" in name else {}
    tensor = torch.tensor(value, dtype=torch.float64)

    def chain_of(number):
        return runnable(name, **{key: number}, **extra)

    assert torch.func.grad(lambda x: final_loss(chain_of(x)))(tensor) != 0
    assert torch.autograd.gradcheck(
        lambda x: final_loss(chain_of(x)), tensor.clone().requires_grad_()
    )
    check_transformation(chain_of(tensor), steps=2)


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.sampled(3)
def test_a_derivative_by_the_first_weights_is_whole_or_refused(name):
    has_option = "partial_derivative" in inspect.signature(getattr(fo, name)).parameters
    tx = runnable(name, **({"partial_derivative": False} if has_option else {}))

    def result(shift):
        return final_loss(tx, {key: w + shift * w.cos() for key, w in PARAMS.items()})

    zero = torch.zeros((), dtype=torch.float64)
    if has_option or name == "lbfgs":
        with pytest.raises(NotImplementedError, match="partial_derivative=True"):
            torch.func.grad(result)(zero)
    else:
        expected = (result(zero + 1e-6) - result(zero - 1e-6)) / 2e-6
        close(torch.func.grad(result)(zero), expected, 1e-6)


def _plain_momentum():
    def update(updates, state):
        state = fo.tree.add(fo.tree.scale(0.9, state), updates)
        return fo.tree.scale(-0.1, state), state

    return fo.GradientTransformation(fo.tree.zeros_like, update)


CUT = {
    "int8": lambda **option: fo.compress_state(fo.sgd(0.1, momentum=0.9), torch.int8, **option),
    "plain": lambda **option: fo.compress_state(_plain_momentum(), torch.int8, **option),
    "soap": fo.soap,
    "shampoo": fo.shampoo,
    "galore": fo.galore,
    "zoom": lambda **option: fo.lbfgs(linesearch=fo.scale_by_zoom_linesearch(9, **option)),
}
WAYS = {
    "backward": lambda f, x: torch.autograd.grad(f(x := x.clone().requires_grad_()), x)[0],
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "grad of vmap": lambda f, x: torch.func.grad(lambda x: torch.func.vmap(f)(x[None])[0])(x),
}


@pytest.mark.parametrize("name", CUT)
@pytest.mark.parametrize("way", WAYS)
def test_a_partial_derivative_is_given_only_to_those_who_ask(name, way):
    def of(tx):
        return lambda x: final_loss(tx, {key: w * x for key, w in PARAMS.items()}, steps=2)

    one = torch.ones((), dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="partial_derivative=True"):
        WAYS[way](of(CUT[name]()), one)
    assert WAYS[way](of(CUT[name](partial_derivative=True)), one).isfinite()
    same(of(CUT[name]())(one.clone().requires_grad_()).detach(), of(CUT[name]())(one))


def test_a_derivative_that_needs_no_missing_part_is_not_refused():
    tx, rate = fo.chain(fo.scale_by_shampoo(), fo.scale(-1)), torch.tensor(0.1)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)

    def moved(lr):
        tx = fo.shampoo(lr)
        return tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0]["0.weight"].sum()

    close(torch.func.grad(moved)(rate).double(), updates["0.weight"].sum(), 1e-6)


SEEDED = [name for name in EVERYTHING if "seed" in inspect.signature(getattr(fo, name)).parameters]


@pytest.mark.parametrize("name", SEEDED)
def test_each_member_can_be_given_its_own_seed(name):
    params = {key: w.bfloat16() if "rounding" in name else w for key, w in PARAMS.items()}
    options = {"gamma": 99.0} if "sophia" in name else {}

    def result(seed):
        return final_loss(runnable(name, seed=seed, **options), params, steps=3)

    expected = torch.stack([result(3), result(41)])
    assert expected[0] != expected[1]
    close(torch.func.vmap(result)(torch.tensor([3, 41])), expected)
    same(result(torch.tensor(3)), expected[0])


def test_a_step_in_place_takes_a_seed_that_is_a_tensor():
    for name in ("add_noise", "psgd_kron"):
        runs = [Run("adapter", runnable(name, seed=x), PARAMS) for x in (7, torch.tensor(7))]
        close(*[run.step(times=2).params for run in runs])


def test_a_batched_seed_has_the_stream_of_its_digits():
    seeds = [0, 7, 9, 10, 99, 100, 123456789, 10**9, 2**32 - 1]
    streams = torch.func.vmap(lambda seed: seeded_stream("a:", seed, seed.device))
    assert streams(torch.tensor(seeds)).tolist() == [stream_of(f"a:{seed}") for seed in seeds]
