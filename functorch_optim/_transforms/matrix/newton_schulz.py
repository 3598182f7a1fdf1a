"""The iteration that makes a matrix nearly orthogonal, and its coefficients."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from ..._rule.fields import Check, checked, field_of

Triple: TypeAlias = tuple[float, float, float]
JORDANS = (3.4445, -4.775, 2.0315)
# Amsel et al. derive these in "The Polar Express", arXiv 2505.16932. The last one repeats.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# Their margin against rounding. It divides the input of each iteration but the repeated one, and
# the matrix once more at the start.
_MARGINS = (1.01**2, *[1.01] * 6, 1.0)
_TRIPLE, _NAME = field_of(Triple), field_of(Literal["polar_express"])


def _canonical(where: str, value: Any) -> Any:
    if isinstance(value, str):
        return checked(where, value, _NAME)
    if isinstance(value, Sequence) and value and isinstance(value[0], list | tuple):
        return tuple([checked(f"{where}[{i}]", own, _TRIPLE) for i, own in enumerate(value)])
    return checked(where, value, _TRIPLE)


Coefficients = TypeAliasType(
    "Coefficients",
    Annotated[Triple | Sequence[Triple] | Literal["polar_express"], Check(_canonical)],
)


def polynomials(coefficients: Any, steps: int) -> list[Triple]:
    """`a`, `b` and `c` of each iteration."""
    if isinstance(coefficients, str):
        pairs = zip(_POLAR_EXPRESS, _MARGINS, strict=True)
        own = [(a / margin, b / margin**3, c / margin**5) for (a, b, c), margin in pairs]
        return [own[min(i, len(own) - 1)] for i in range(steps)]
    if not isinstance(coefficients[0], tuple):
        return [coefficients] * steps
    if len(coefficients) != steps:
        raise ValueError(
            f"ns_coefficients are for {len(coefficients)} iterations, but ns_steps is {steps}. "
            f"Pass ns_steps={len(coefficients)}."
        )
    return list(coefficients)


def iterated(matrices: Tensor, triples: Sequence[Triple], size: float) -> Tensor:
    """The last iteration also scales by `size`, which costs no pass there."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices if matrices.ndim == 2 else matrices.flatten(0, -3)
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for (a, b, c), gain in zip(triples, [1.0] * (len(triples) - 1) + [size], strict=True):
        gram = x.mT @ x if is_tall else x @ x.mT
        terms = add_product(gram, gram, gram, beta=b, alpha=c)
        left, right = (x, terms) if is_tall else (terms, x)
        x = add_product(x, left, right, beta=a * gain, alpha=gain)
    return x.view(matrices.shape)
