"""The 8-bit format, against a table of its codes that is built from its description."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from functorch_optim._precision import int8_blocks, random_bits


def bits_for(values, key=1):
    return random_bits.element_bits(random_bits.positions_in(values), torch.tensor(key), 1)


def round_trip(values, bits=None):
    codes, scales = int8_blocks.encoded(values, bits)
    assert (codes.min() >= -128 and codes.max() <= 127) or not values.isfinite().all()
    return int8_blocks.decoded(codes.to(torch.int8), scales)


@pytest.mark.parametrize(("signed", "mantissa"), [(0, 3), (0, 4), (0, 5), (0, 6), (1, 3), (1, 4)])
def test_codes_are_small_floats_with_subnormals(signed, mantissa):
    def value(byte):
        sign, size = (-1, byte - 128) if signed and byte >= 128 else (1, byte)
        exponent, fraction = divmod(size, 2**mantissa)
        return sign * (
            fraction if exponent == 0 else (2**mantissa + fraction) * 2 ** (exponent - 1)
        )

    codes = torch.arange(256, dtype=torch.uint8).view(torch.int8)
    scales = torch.full((4,), (-1) ** signed * 0.25 * (1 + mantissa / 8))
    assert int8_blocks.decoded(codes, scales).tolist() == [value(b) / 4 for b in range(256)]


@given(st.integers(-80, 100), st.integers(0, 12), st.booleans(), st.integers(1, 200))
def test_a_value_is_rounded_to_a_neighbour(exponent, octaves, signed, size):
    values = 2.0 ** (exponent - octaves * torch.rand(size))
    values = values * (torch.randn(size).sign() if signed else 1)
    largest = values.abs().max()
    for bits, spacings in ((None, 0.5), (bits_for(values), 1)):
        error = (round_trip(values, bits) - values).abs()
        assert (error <= spacings * (values.abs() / 8).clamp(min=largest / 1024)).all()


@pytest.mark.parametrize("signed", [False, True])
def test_rounding_has_no_bias_down_to_the_smallest_code(signed):
    block = torch.logspace(0, -5 if signed else -9, 64) * (torch.randn(64).sign() if signed else 1)
    values = block.repeat(20_000, 1)
    rounded = round_trip(values, bits_for(values)).double()
    five_deviations = 5 * rounded.std(0) / len(values) ** 0.5
    assert ((rounded.mean(0) - block).abs() <= five_deviations + 1e-4 * block.abs()).all()


def test_zero_stays_zero_and_a_positive_value_stays_positive():
    values = torch.tensor([1.0, 0.0, 1e-30, -0.0])
    for bits in (None, bits_for(values)):
        assert round_trip(values, bits).sign().tolist() == [1, 0, 1, 0]
    assert not round_trip(torch.zeros(70)).any()
    assert not int8_blocks.decoded(torch.zeros(64, dtype=torch.int8), torch.zeros(1)).any()


def test_whether_a_value_cancels_exactly_changes_no_neighbour():
    blocks = torch.linspace(-1, 1, 64).repeat(2, 1)
    blocks[:, 5] = torch.tensor([0.0, 1e-9])
    assert torch.equal(*round_trip(blocks))


@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
def test_a_fault_is_not_hidden_and_stays_in_its_block(fault):
    values = torch.ones(128)
    values[3] = fault
    back = round_trip(values)
    assert not back[3].isfinite() and (back[64:] == 1).all()


def test_the_hash_is_the_wrapping_one_in_python_integers():
    def expected(position, key, draw):
        x = (position + key * 0x2545F491 + draw * 0x9E3779B9) * 0x7FEB352D % 2**32
        return (x ^ (x >> 15)) * 0x846CA68B % 2**32 >> 8

    positions = [0, 1, 77, 2**31 - 1, -5]
    found = random_bits.element_bits(torch.tensor(positions).int(), torch.tensor(2.0**24 - 1), 2)
    assert found.tolist() == [expected(position, 2**24 - 1, 2) for position in positions]


def test_draws_are_uniform_and_unrelated_across_steps_leaves_positions_and_draws():
    def drawn(leaf, step, draw, shift=0):
        key = random_bits.step_keys(
            torch.tensor(random_bits.stream_of(leaf)), 7, torch.tensor(step)
        )
        positions = torch.arange(100_000, dtype=torch.int32) + shift
        return random_bits.uniform(random_bits.element_bits(positions, key, draw))

    rows = torch.stack(
        [drawn("a", 0, 0), drawn("a", 1, 0), drawn("b", 0, 0), drawn("a", 0, 1)]
        + [drawn("a", 0, 0, shift) for shift in (1, 2, 64, 4096)]
    )
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.015
    assert (rows[0].histc(10, 0, 1) - 10_000).abs().max() < 400
