"""What ten times the leaves cost."""

from collections.abc import Iterator

from .contenders import Problem, adapter
from .shapes import small_tensors
from .timing import Ratio, compare


def tenfold(device: str, budget: float) -> Iterator[tuple[str, Ratio]]:
    """The time for 10,000 small tensors over that for 1,000."""
    few, many = (Problem(small_tensors(layers), device) for layers in (500, 5000))
    yield "construction", compare(lambda: adapter(few), lambda: adapter(many), device, budget)
    first_steps = (
        lambda problem=problem: adapter(problem, compiled=False)() for problem in (few, many)
    )
    yield "construction and first step, eager", compare(*first_steps, device, budget)
    for name, compiled in (("eager", False), ("compiled", True)):
        steps = (adapter(problem, compiled=compiled) for problem in (few, many))
        yield f"step, {name}", compare(*steps, device, budget)
