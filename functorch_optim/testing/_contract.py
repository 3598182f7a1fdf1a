"""The contract that every transformation keeps."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._rule.transformation import GradientTransformation, require_transformation
from .._step.updates import apply_updates
from .._trees.mapping import map_leaves
from .._trees.pairs import is_inexact
from .._trees.structure import Tree, flatten, map_tensors
from ._promise import check_promises
from ._runs import AdapterRun, InPlaceRun, PureRun, Run, Unrolled, copied

Start: TypeAlias = Callable[[type[Run]], Any]  # begins a new run in one of the ways

_SHAPES = {
    "embed.weight": (7, 4),
    "layers.0.weight": (3, 5),
    "layers.0.bias": (3,),
    "layers.1.weight": (2, 3, 2, 2),
    "layers.1.bias": (70,),
    "layers.2.weight": (0, 3),
    "head.weight": (257, 128),  # The native step takes it in several chunks.
    "gain": (),
}
_WAYS: dict[type[Run], str] = {
    PureRun: "tx.update",
    InPlaceRun: "fo.make_step",
    AdapterRun: "fo.Optimizer",
}
# The ways add and multiply in different orders, so they agree only up to rounding.
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 2**-8,
    torch.bfloat16: 2**-5,
}


def check_transformation(
    tx: GradientTransformation,
    params: Tree = None,
    *,
    steps: int = 8,
    compile: bool = False,
    extras: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> None:
    """Check that a transformation keeps the library's contract, or raise `AssertionError`.

    1. It writes to no input.
    2. It has no hidden state: the same arguments give the same result. Drawing from torch's global
       generator counts as hidden state, because no checkpoint of the chain holds it. A rule or a
       schedule that is declared with `fo.traceable` keeps that promise.
    3. Its state keeps its structure, shapes and dtypes.
    4. `tx.update`, `fo.make_step` and `fo.Optimizer` give the same finite weights.
    5. In each of them, a run that is saved and loaded halfway ends bit for bit as an unbroken one.

    With `strict`, it also checks the pure update:

    6. Gradients that are all zero give finite weights.
    7. Under `vmap`, each member gets the weights of a run by itself.
    8. `torch.func.grad` through it is finite, also where the gradients are zero.
    9. It compiles with `fullgraph=True`, to the same weights. This resets `torch.compile`'s caches.

    It does not check your formula: compare that with an independent implementation. The gradients
    are made up, and some are missing. Your `params` are not changed.

    Args:
        tx: A rule, a pair of plain functions, or any chain.
        params: A tree of tensors. The default has float64 leaves of many shapes, among them a 0-d,
            an empty and a large one, or only its matrices if `tx` refuses the rest. Pass your own
            if `tx` selects by name. In a narrower dtype, the ways may differ by more rounding.
        steps: The length of each run. Let it cover your longest period twice.
        compile: Check the two in-place ways with `compile=True`.
        extras: Keywords for plain-function stages. SAM's `grad_fn`, the loss and per-example
            gradients are supplied.
        strict: Check 6 to 9 too. That takes some seconds more.

    Examples:
        >>> from functorch_optim.testing import check_transformation
        >>> check_transformation(fo.chain(fo.clip(1.0), fo.adamw()))
    """
    require_transformation("check_transformation", tx)
    if not (isinstance(steps, int) and steps >= 2):
        raise ValueError(f"steps must be 2 or more, to resume in between, but is {steps!r}.")
    tree = _default_params(tx, extras or {}) if params is None else params

    def start(way: type[Run]) -> Any:
        return way(tx, tree, compile, extras or {})

    with _blaming("tx.update"):
        check_promises(tx, tree, steps)
        expected = _checked_pure_run(start(PureRun), tree, steps)
    for way, name in _WAYS.items():
        with _blaming(name):
            _check_way(start, way, expected, steps)
    if strict:
        _check_transforms(Unrolled(start(PureRun), steps))


def _check_transforms(run: Unrolled) -> None:
    weights, zeros = run.weights, map_tensors(torch.zeros_like, run.grads)
    with _blaming("tx.update on gradients that are all zero"):
        _require_finite(run(weights, zeros), "Gradients that are all zero made {} infinite or NaN.")
    with _blaming("torch.func.vmap of tx.update"):
        members = [(weights, run.grads), map_tensors(lambda x: x * -0.5, (weights, run.grads))]
        alone = [run(*member) for member in members]
        together = torch.func.vmap(run)(*map_leaves(lambda *own: torch.stack(own), *members))
        for i, expected in enumerate(alone):
            own, problem = map_tensors(itemgetter(i), together), "vmap gives other weights"
            _require_equal(own, expected, problem, _tolerance(expected))
    for grads, which in ((run.grads, "ordinary gradients"), (zeros, "gradients that are zero")):
        with _blaming("torch.func.grad through tx.update"):
            final, pullback = torch.func.vjp(run, weights, grads)[:2]
            of_weights, of_grads = pullback(map_tensors(torch.ones_like, final))
            problem = (
                f"At {which}, the derivative through tx.update is infinite or NaN in {{}}. Take "
                "roots with fo.safe_sqrt, and guard a division on both sides of a torch.where."
            )
            _require_finite({"weights": of_weights, "grads": of_grads}, problem)
    with _blaming("torch.compile(fullgraph=True) of tx.update"):
        torch.compiler.reset()  # Otherwise the ninth check would pass the limit on recompiles.
        compiled = torch.compile(run.step, fullgraph=True, backend="eager")
        found, problem = run(weights, run.grads, compiled), "torch.compile gives other weights"
        _require_equal(found, alone[0], problem, _tolerance(found))


def _tolerance(params: Tree) -> float:
    dtypes = [w.dtype for w in flatten(params).values if is_inexact(w)]
    return max([_TOLERANCES.get(dtype, 1.0) for dtype in dtypes], default=0.0)


def _require_finite(tree: Tree, problem: str) -> None:
    flat = flatten(tree)
    for path, tensor in zip(flat.paths, flat.values, strict=True):
        if not tensor.isfinite().all():
            raise AssertionError(problem.format(_name(path)))


def _default_params(tx: GradientTransformation, extras: Mapping[str, Any]) -> Tree:
    draw = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu"
    )
    params = {name: draw(shape) for name, shape in _SHAPES.items()}
    matrices = {name: w for name, w in params.items() if w.ndim == 2 and w.numel()}
    try:
        PureRun(tx, params, False, extras).advance(1)
    except Exception:
        with _blaming("tx.update on the default params, in place of which you can pass your own,"):
            PureRun(tx, matrices, False, extras).advance(1)
        return matrices
    return params


@contextlib.contextmanager
def _blaming(way: str) -> Iterator[None]:
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"{way} raised {type(error).__name__}: {error}") from error


def _checked_pure_run(run: PureRun, params: Tree, steps: int) -> PureRun:
    _require_equal(run.params, params, "init writes to its input, the params")
    first = run.tx.init(run.params)
    _require_equal(first, run.state, "init has hidden state: a second call gave another result")
    for step in range(steps):
        grads = run.gradient_at(run.params)
        inputs = {"grads": grads, "state": run.state, "params": run.params}
        before, results = copied(inputs), []
        for _ in range(2):
            results.append(dict(zip(("updates", "state"), run.update(grads), strict=True)))
            _require_equal(inputs, before, f"update writes to an input at step {step}")
        _require_equal(
            results[1],
            results[0],
            f"update has hidden state, such as a global variable or torch's random generator: at "
            f"step {step}, a second call with the same arguments gave another result",
        )
        updates, run.state = results[0].values()
        run.params, run.steps = apply_updates(run.params, updates), step + 1
        _require_same_form(run.state, first, f"tx.update at step {step}")
    _require_finite(run.params, "Finite gradients made {} infinite or NaN.")
    return run


def _check_way(start: Start, way: type[Run], expected: PureRun, steps: int) -> None:
    name, unbroken = _WAYS[way], start(way)
    for step in range(steps):
        grads = unbroken.gradient_at(unbroken.params)
        before = copied(grads)
        unbroken.step(grads)
        _require_equal(grads, before, f"{name} writes to an input, the gradients, at step {step}")
    tolerance = _tolerance(expected.params)
    if way is PureRun:
        problem, tolerance = "update has hidden state: a second run gave other", 0.0
    else:
        problem = f"The three ways do not agree: {name} and tx.update give other"
    _require_equal(unbroken.params, expected.params, f"{problem} weights", tolerance)
    if way is InPlaceRun:
        _require_same_form(unbroken.state, expected.state, name)
        _require_equal(unbroken.state, expected.state, f"{problem} state", tolerance)
    resumed = start(way).advance(steps // 2).resumed().advance(steps - steps // 2)
    ends = [
        {"params": run.params, "state": run.checkpoint()["state"]} for run in (resumed, unbroken)
    ]
    _require_equal(ends[0], ends[1], f"A resume is not exact in {name}")


def _name(path: tuple[Any, ...]) -> str:
    return repr("/".join(map(str, path)))


def _form(state: Tree) -> dict[str, str]:
    flat = flatten(state)
    return {
        _name(path): f"{x.dtype} of shape {tuple(x.shape)}"
        if isinstance(x, Tensor)
        else "no tensor"
        for path, x in zip(flat.paths, flat.values, strict=True)
    }


def _require_same_form(state: Tree, first: Tree, where: str) -> None:
    now, then = _form(state), _form(first)
    for key in {**then, **now}:
        if now.get(key) != then.get(key):
            raise AssertionError(
                f"The state does not keep its form in {where}: {key} was "
                f"{then.get(key, 'absent')}, and is {now.get(key, 'absent')}."
            )


def _require_equal(actual: Tree, expected: Tree, problem: str, tolerance: float = 0.0) -> None:
    ours, theirs = (
        dict(zip(f.paths, f.values, strict=True)) for f in map(flatten, (actual, expected))
    )
    for path in {**theirs, **ours}:
        found, wanted = ours.get(path), theirs.get(path)
        try:
            if isinstance(wanted, Tensor | float):
                torch.testing.assert_close(
                    found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True
                )
            elif found is not wanted and not (type(found) is type(wanted) and found == wanted):
                raise AssertionError(f"{found!r} is not {wanted!r}.")
        except (AssertionError, TypeError) as difference:
            raise AssertionError(f"{problem}. At {_name(path)}: {difference}") from None
