"""Each operation of the generated code against torch's own, in a leaf's loop and as scalar work."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from functorch_optim._native import platform
from functorch_optim._native.launch import Gradients, Leaf, launch
from functorch_optim._native.leaf_loop import Body, Memory, loop_source
from functorch_optim._native.operations import lowered
from functorch_optim._native.program import Program
from functorch_optim._native.scalar_work import ScalarWork
from functorch_optim._native.values import Unsupported
from functorch_optim._tracing.tracer import Tracer, ancestors

from ..support import same

pytestmark = pytest.mark.skipif(platform.target() is None, reason="needs the native step")
F32, F64, I32, I64 = torch.float32, torch.float64, torch.int32, torch.int64


def _methods(names, arity):
    return {name: lambda *x, name=name: getattr(torch, name)(*x[:arity]) for name in names.split()}


# These give torch's bits, but for those of a NaN.
EXACT = {
    **_methods(
        "neg abs sign sgn floor ceil trunc round reciprocal signbit isnan isinf isfinite", 1
    ),
    **_methods("nan_to_num logical_not zeros_like ones_like square", 1),
    **_methods("add sub rsub mul div copysign eq ne lt le gt ge", 2),
    **_methods("logical_and logical_or logical_xor", 2),
    "where": lambda x, y, z: torch.where(x > y, z, 0.1),
    "masked_fill": lambda x, y, z: x.masked_fill(y > z, -2.0),
    "numbers": lambda x, y, z: (0.1 - x) * 1e-3 / 7 + torch.full_like(y, -0.0),
    "cube": lambda x, y, z: x**3,
    "truncated": lambda x, y, z: torch.div(x, y, rounding_mode="trunc"),
    "other limits": lambda x, y, z: x.nan_to_num(1.0, 2.0, 3.0),
    "flags": lambda x, y, z: ((x > 0) & (y > 0) | ~(z > 0)) ^ (x < y),
    "flags as numbers": lambda x, y, z: (x > 0) * y + (z > 0).long() + ((x > 0) + (y > 0)),
    "bfloat16": lambda x, y, z: x.bfloat16().float(),
    "float16": lambda x, y, z: x.float().half().float(),
    "a sum in bfloat16": lambda x, y, z: (x.bfloat16() + y.bfloat16()).float(),
    "precisions": lambda x, y, z: x.float().double(),
    "integers": lambda x, y, z: x.nan_to_num(0.0).clamp(-1e9, 1e9).int(),
    "bits": lambda x, y, z: (x.nan_to_num(0.0).float().view(I32) & -256).view(F32),
}
# torch's scalar and vector code differ from each other in the sign of a zero or in a last digit.
ROUNDED = {
    **_methods("sqrt rsqrt relu sigmoid exp exp2 expm1 log log2 log10 log1p erf", 1),
    **_methods("sin cos tan atan tanh asinh", 1),
    **_methods("maximum minimum atan2 pow", 2),
    **_methods("clamp", 3),
    "clamp to numbers": lambda x, y, z: x.clamp(-1, 2) * y.clamp(min=0).clamp(max=1),
    "sinh": lambda x, y, z: x.clamp(-80, 80).sinh(),
    "cosh": lambda x, y, z: x.clamp(-80, 80).cosh(),
    **{f"power {p}": lambda x, y, z, p=p: x**p for p in (0.5, -0.5, -1, -2, 1.5, 0, 1)},
    "power of a number": lambda x, y, z: 0.9**x,
}
# These may round a product together with a sum, or overflow in between, so they get tame values.
TAME = {
    **_methods("addcmul addcdiv lerp", 3),
    **_methods("fmod remainder floor_divide", 2),
    "alpha": lambda x, y, z: torch.sub(torch.add(x, y, alpha=0.3), z, alpha=3),
    "value": lambda x, y, z: torch.addcmul(x, y, z, value=0.1),
    "lerp by a number": lambda x, y, z: torch.lerp(x, y, 0.9),
}
ON_INTEGERS = {
    **_methods("neg abs sign bitwise_not", 1),
    **_methods("add sub mul maximum minimum bitwise_and bitwise_or bitwise_xor lt ge eq", 2),
    **_methods("clamp", 3),
    "left": lambda x, y, z: x << (y % 80 - 8),
    "right": lambda x, y, z: x >> (y % 80 - 8),
    "constant shifts": lambda x, y, z: (x << 7) ^ (y >> 31),
    "division": lambda x, y, z: x // 7 + torch.div(y, 3, rounding_mode="trunc") + z.fmod(5),
    "narrowed": lambda x, y, z: x.to(torch.int8).long() + y.int(),
    "as floats": lambda x, y, z: x.float() + y / 3,
}


def traced(function, operands):
    tracer = Tracer()
    inputs = list(map(tracer.input, operands))
    with tracer:
        result = function(*inputs)
    return tracer, tracer.nodes_of(inputs), tracer.nodes_of(result)


def in_a_leaf(function, operands):
    tracer, inputs, result = traced(function, operands)
    body = Body()
    known = {node: body.operand(Memory(node.meta["val"].dtype)) for node in inputs}
    known |= {node: body.values.number(x.item(), x.dtype) for node, x in tracer.constants.items()}
    for node in ancestors([result]):
        known[node] = lowered(body.values, node, known)
    found = torch.empty_like(result.meta["val"])
    body.operand(Memory(found.dtype))
    body.stores[len(operands)] = known[result]
    gradients = Gradients(1)
    gradients.point_at([operands[0].data_ptr()])
    leaf = Leaf(len(found), 0, 0, 0, [x.data_ptr() for x in (*operands[1:], found)])
    source = loop_source(body, platform.target().width)
    Program([launch(source, [leaf], gradients, torch.zeros(1), [], False)]).run()
    return found


def as_scalar_work(function, operands):
    tracer, inputs, result = traced(function, list(map(torch.ones_like, operands)))
    work = ScalarWork(tracer.constants)
    for node, x in zip(inputs, operands, strict=True):
        work.add_input(node).copy_(x)
    Program(work.instructions_for(ancestors([result]))).run()
    return work.tensors[result]


def with_all_pairs(special, drawn, dtype):
    special = torch.tensor(special, dtype=dtype)
    rows = torch.cat([torch.cartesian_prod(*[special] * 3), torch.tensor(drawn, dtype=dtype)])
    return [column.clone() for column in rows.T]


def triples(elements):
    return st.lists(st.tuples(elements, elements, elements), min_size=1, max_size=40)


def any_floats(dtype, drawn):
    limits = torch.finfo(dtype)
    special = [
        0.0,
        -0.0,
        1.0,
        -2.5,
        0.5,
        math.inf,
        -math.inf,
        math.nan,
        limits.max,
        limits.tiny / 8,
    ]
    return with_all_pairs(special, drawn, dtype)


each_float = pytest.mark.parametrize("dtype", [F32, F64], ids=["float32", "float64"])
quickly = hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 4, 2))


@each_float
@pytest.mark.parametrize("name", EXACT)
@quickly
@hypothesis.given(drawn=triples(st.floats(width=32)))
def test_it_has_torchs_bits(name, dtype, drawn):
    operands = any_floats(dtype, drawn)
    expected = EXACT[name](*operands)
    for way in (in_a_leaf, as_scalar_work):
        found = way(EXACT[name], operands)
        same(found, expected)
        same(found.signbit() & ~found.isnan(), expected.signbit() & ~expected.isnan())


@each_float
@pytest.mark.parametrize("name", ROUNDED)
@quickly
@hypothesis.given(drawn=triples(st.floats(width=32)))
def test_it_is_within_a_rounding_of_torch(name, dtype, drawn):
    operands = any_floats(dtype, drawn)
    limits = torch.finfo(dtype)
    expected = ROUNDED[name](*operands)
    for way in (in_a_leaf, as_scalar_work):
        found = way(ROUNDED[name], operands)
        options = {"rtol": 4 * limits.eps, "atol": limits.tiny, "equal_nan": True}
        torch.testing.assert_close(found, expected, **options)


@each_float
@pytest.mark.parametrize("name", TAME)
@quickly
@hypothesis.given(drawn=triples(st.integers(-400, 400).map(lambda x: x / 64)))
def test_a_formula_of_several_steps_equals_torchs(name, dtype, drawn):
    special = [0.0, -0.0, 1.0, -2.5, 0.5, math.inf, -math.inf, math.nan]
    operands = with_all_pairs(special, drawn, dtype)
    tolerance = 8 * torch.finfo(dtype).eps
    for way in (in_a_leaf, as_scalar_work):
        options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        torch.testing.assert_close(way(TAME[name], operands), TAME[name](*operands), **options)


@pytest.mark.parametrize("dtype", [I32, I64], ids=["int32", "int64"])
@pytest.mark.parametrize("name", ON_INTEGERS)
@quickly
@hypothesis.given(drawn=triples(st.integers(-(2**31), 2**31 - 1)))
def test_integers_wrap_around_as_in_torch(name, dtype, drawn):
    limits = torch.iinfo(dtype)
    operands = with_all_pairs([0, 1, -1, 40, 72, limits.min, limits.max], drawn, dtype)
    for way in (in_a_leaf, as_scalar_work):
        same(way(ON_INTEGERS[name], operands), ON_INTEGERS[name](*operands))


INDICES = torch.tensor([[4, 0], [1, 1]])
MOVES = {
    "a table": lambda x, y: torch.stack([x, x[2].expand(5), x > 0], 1).float(),
    "a join": lambda x, y: torch.cat([y.T, y.T[:1]]).unbind()[2] * 2,
    "a gather": lambda x, y: torch.nn.functional.pad(y, (0, 2), value=7.0)[:, INDICES].sum(2),
    "a scatter": lambda x, y: x.index_put((INDICES[0],), y[:2, 0]),
    "a broadcast": lambda x, y: x[:, None] * y.sum(0, keepdim=True) + y.T.sum(),
    "a count": lambda x, y: (x > 0).sum(),
    "nothing": lambda x, y: x[:0].sum() + x[:0],
}


@pytest.mark.parametrize("name", MOVES)
def test_scalar_work_moves_and_adds_as_torch_does(name):
    operands = [torch.randint(-9, 9, shape).double() for shape in ((5,), (4, 3))]
    same(as_scalar_work(MOVES[name], operands), MOVES[name](*operands))


REFUSED = {
    "a function that it lacks": lambda x, y: x.erfinv(),
    "a divisor that may be zero": lambda x, y: x.long() // y.long(),
    "an index that may be out of range": lambda x, y: x[y.long()],
    "a bound on which torch's versions disagree": lambda x, y: x.clamp(max=math.nan),
    "a write in place": lambda x, y: (x + 1).mul_(y),
    "a dtype that it lacks": lambda x, y: x.to(torch.uint8),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_safe_code_is_refused(name):
    with pytest.raises(Unsupported):
        as_scalar_work(REFUSED[name], [torch.ones(3), torch.ones(3)])
