"""The line search for the strong Wolfe conditions."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._rule.fields import PositiveCount, Range, Size, Unlisted
from ..._rule.partial_derivatives import without_derivative
from .linesearch import Line, LineSearch, Share, Trial, either

Longest = Annotated[float | Tensor, Range(above=0, at_most=math.inf)]


@dataclass(frozen=True)
class scale_by_zoom_linesearch(LineSearch):
    """Scale the update by a step size `t` that meets the strong Wolfe conditions.

        f(w + t u) <= f(w) + slope_rtol * t * g'u
        |g(w + t u)'u| <= curv_rtol * |g'u|

    It goes after the learning rate, and makes the trials of torch's `strong_wolfe`. If none meets
    both conditions, it takes the lowest, or else no step. So the loss never rises, and a NaN counts
    as too far. `fo.metrics` reports `linesearch/step_size` and `linesearch/evaluations`.
    Derivatives treat `t` as a constant.

    Args:
        max_linesearch_steps: The most trials in a step.
        max_learning_rate: The largest `t`.
        increase_factor: The most by which `t` grows from one trial to the next.
        slope_rtol: The share of the predicted decrease that a step must achieve.
        curv_rtol: The share of the slope that may be left.
        stepsize_precision: It takes a decrease as soon as it knows the best `t` this well.
        initial_guess_strategy: Begin with `"one"`, or `"keep"` the last step's `t`.
        partial_derivative: Let a derivative treat the step size as constant, and not raise.

    Examples:
        >>> tx = fo.chain(fo.sgd(1.0), fo.scale_by_zoom_linesearch(15))

    It is algorithms 3.5 and 3.6 of Nocedal and Wright, "Numerical Optimization", 2006.
    """

    max_linesearch_steps: PositiveCount
    max_learning_rate: Longest | None = None
    _: KW_ONLY
    increase_factor: Annotated[float | Tensor, Range(above=1)] = 10.0
    slope_rtol: Share = 1e-4
    curv_rtol: Share = 0.9
    stepsize_precision: Size = 1e-5
    initial_guess_strategy: Literal["keep", "one"] = "keep"
    partial_derivative: Unlisted = False

    def _step(self, line: Line, found: Trial) -> Tensor:
        """The step size is interpolated from heights and slopes, which have no derivative."""
        if self.partial_derivative:
            return line.step(found.t)
        sources = [line.start.value, line.direction, found.value]
        return line.step(without_derivative(found.t, sources, "a zoom search's step size"))

    def _search(self, line: Line, last: Tensor) -> tuple[Trial, Tensor]:
        start = line.start
        longest = math.inf if self.max_learning_rate is None else self.max_learning_rate
        t = last if self.initial_guess_strategy == "keep" else torch.ones_like(last)
        # The best trial so far, and once a minimum is enclosed, the other end of its bracket.
        low = high = start
        goes_on, count = line.descends, torch.zeros_like(line.descends, dtype=torch.int64)
        is_enclosed = has_stalled = torch.zeros_like(goes_on)
        for i in range(self.max_linesearch_steps if in_any_member(goes_on) else 0):
            new, before = line.at(torch.where(goes_on, t.clamp(max=longest), 0.0), True), low
            count, is_lower = count + goes_on, new.height < low.height
            too_far = new.height > start.height + self.slope_rtol * new.t * start.slope
            too_far = too_far | (~is_lower if i > 1 else ~is_lower & is_enclosed)
            is_good = ~too_far & (new.slope.abs() <= -self.curv_rtol * start.slope)
            if not in_any_member(goes_on & ~is_good):
                return either(goes_on, new, low), count

            passed = too_far | (new.slope * torch.where(is_enclosed, high.t - low.t, 1.0) >= 0)
            is_enclosed = is_enclosed | passed
            leads = is_good | is_lower | ~is_enclosed
            high = either(leads, either(passed, low, high), new)
            low = either(goes_on & leads, new, low)
            is_over = torch.where(is_enclosed, self._is_narrow(start, low, high), new.t >= longest)
            goes_on = goes_on & ~is_good & ~is_over
            if not in_any_member(goes_on):
                break
            inside, stalls = _within(low, high, has_stalled)
            nearest = new.t + 0.01 * (new.t - before.t)
            beyond = _cubic_minimum(before, new, nearest, new.t * self.increase_factor)
            t, has_stalled = torch.where(is_enclosed, inside, beyond), stalls & is_enclosed
        return low, count

    def _is_narrow(self, start: Trial, low: Trial, high: Trial) -> Tensor:
        """Whether `t` is known well enough, or the loss could only change by its rounding."""
        width, rounding = (high.t - low.t).abs(), torch.finfo(low.t.dtype).eps * start.height.abs()
        is_known = (width <= self.stepsize_precision) & (low.t > 0)
        return is_known | (width * -start.slope <= rounding)


def _cubic_minimum(a: Trial, b: Trial, least: Tensor, most: Tensor) -> Tensor:
    """Of the cubic with the heights and slopes of two trials. If it has none, the middle."""
    d1 = a.slope + b.slope - 3 * (a.height - b.height) / (a.t - b.t)
    d2 = (d1 * d1 - a.slope * b.slope).sqrt() * (b.t - a.t).sign()
    t = b.t - (b.t - a.t) * ((b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2))
    return torch.where(t.isnan(), (least + most) / 2, t.clamp(least, most))


def _within(low: Trial, high: Trial, has_stalled: Tensor) -> tuple[Tensor, Tensor]:
    """The next trial in a bracket, and whether it is near an end. The next such is moved inward."""
    least, most = torch.minimum(low.t, high.t), torch.maximum(low.t, high.t)
    t = torch.where(high.height.isfinite(), _cubic_minimum(low, high, least, most), low.t)
    inward = t.clamp(least + 0.1 * (most - least), most - 0.1 * (most - least))
    is_moved = has_stalled | (t <= least) | (t >= most)
    return torch.where(is_moved, inward, t), (t != inward) & ~is_moved
