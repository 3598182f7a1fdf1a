"""Loading a run from before experts were stacks, and before routers were no hidden matrices."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._plan.plan import Plan
from .._trees.hidden import fused_experts, usual_others
from .._trees.leaves import Leaves, Members
from .._trees.messages import listing
from .._trees.selectors import min_ndim
from .matching import matching_keys


def regrouped_leaves(leaves: Leaves) -> Members:
    return (usual_others(leaves) | fused_experts()._select(leaves)) & min_ndim(2)._select(leaves)


def outdated_keys(plan: Plan, leaf: int, saved: Mapping[str, Any]) -> list[str]:
    """If a regrouped leaf's saved state is that of its former treatment, the keys to drop."""
    specs, like = plan.leaf_specs(leaf), plan.leaves.tensors[leaf].shape
    kept = matching_keys(plan, leaf, saved)
    shapes = {key: getattr(value, "shape", ()) for key, value in saved.items() if key not in kept}
    tensors = {key: shape for key, shape in shapes.items() if shape}
    resized = any(key in specs and shape != specs[key].shape for key, shape in tensors.items())
    is_former = tensors.keys() - specs.keys() or (resized and like in tensors.values())
    return list(shapes) if is_former and specs.keys() - set(kept) else []


def warn_of_restarts(names: Sequence[str]) -> None:
    if names:
        warnings.warn(
            f"The checkpoint treats {listing(names)} as an earlier release did, so their state "
            "begins anew. To go on as before, pass others=False to fo.muon_with_adamw or "
            "fo.hidden_matrices, and stacks=False to fo.soap or fo.galore.",
            stacklevel=2,
        )
