"""What ten times the leaves, groups or parts cost."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

import functorch_optim as fo

from .contenders import Problem, Step, adapter
from .shapes import small_tensors
from .timing import Ratio, compare


def tenfold(device: str, budget: float) -> Iterator[tuple[str, Ratio]]:
    """The time for 10,000 small tensors over that for 1,000."""
    few, many = (Problem(small_tensors(layers), device) for layers in (500, 5000))
    yield "construction", compare(lambda: adapter(few), lambda: adapter(many), device, budget)
    first_steps = (
        lambda problem=problem: adapter(problem, compiled=False)() for problem in (few, many)
    )
    yield "construction and first step", compare(*first_steps, device, budget)
    yield "step", compare(adapter(few), adapter(many), device, budget)


def _model(count: int) -> nn.Module:
    model = nn.ParameterDict({f"w{i}": torch.ones(2, 2) for i in range(count)})
    for param in model.parameters():
        param.grad = torch.ones(2, 2)
    return model


def _in_every_way(build: Callable[[list[str]], fo.GradientTransformation]) -> Callable[[int], Step]:
    def prepared(count: int) -> Step:
        model = _model(count)
        params = fo.detach(dict(model.named_parameters()))

        def run() -> None:
            tx = fo.chain(fo.clip_by_global_norm(1.0), build(list(params)))
            tx.update(params, tx.init(params), params)
            optimizer = fo.Optimizer(model, tx)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())

        return run

    return prepared


def _groups(names: list[str]) -> fo.GradientTransformation:
    groups = {name: fo.Group(fo.glob(name), lr=fo.times(i)) for i, name in enumerate(names)}
    return fo.with_groups(fo.adamw(), groups)


def _parts(names: list[str]) -> fo.GradientTransformation:
    return fo.partition({n: (fo.glob(n), fo.lamb(1e-3, mask=fo.min_ndim(2))) for n in names})


def _added_groups(count: int) -> Step:
    model = _model(count)

    def run() -> None:
        first, *others = model.parameters()
        optimizer = fo.Optimizer([first], fo.adamw(mask=fo.glob("*0")), module=model)
        for param in others:
            optimizer.add_param_group({"params": [param], "lr": 0.1})
        optimizer.step()

    return run


# Each group or part has a leaf of its own.
MANY = {
    "groups": _in_every_way(_groups),
    "parts": _in_every_way(_parts),
    "add_param_group": _added_groups,
}


def tenfold_groups(budget: float) -> Iterator[tuple[str, Ratio]]:
    """The time for 500 over that for 50, from building the chain through a step and a load."""
    for name, prepared in MANY.items():
        yield name, compare(prepared(50), prepared(500), "cpu", budget)
