"""The chains that earlier releases have saved, where they differ from today's."""

import contextlib
import re
from collections.abc import Iterator

from ..._trees.hidden import fused_experts, usual_others
from ..._trees.leaves import Leaves
from ..._trees.selectors import min_ndim


@contextlib.contextmanager
def naming_changed_defaults(leaves: Leaves) -> Iterator[None]:
    """Around a load. If it fails on a model with experts or routers, name the former defaults."""
    try:
        yield
    except ValueError as error:
        regrouped = usual_others(leaves) | fused_experts()._select(leaves)
        if regrouped.isdisjoint(min_ndim(2)._select(leaves)):
            raise
        raise ValueError(
            f"{error} If the checkpoint is from before release 0.3, which tells experts and "
            "routers from other matrices, it resumes exactly with stacks=False in fo.soap or "
            "fo.galore, and with others=False in fo.muon_with_adamw or fo.hidden_matrices."
        ) from None


def former_signatures(chain: str) -> list[str]:
    """How the first release named the stages of a chain that holds `fo.adan`.

    Its decay was a stage of its own, which was left out if it was 0 and the chain had another.
    """
    step = r"(?<![^ ])(\w*)proximal_descent([^>]*?)(?= >|$)"
    rate = r"\1scale_by_learning_rate\2"
    return [re.sub(step, old, chain) for old in (rf"\1add_decayed_weights\2 > {rate}", rate)]
