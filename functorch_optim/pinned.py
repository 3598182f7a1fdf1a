"""The stages that ready-made chains hold, and that you never build yourself.

Pickles and checkpoints name them, so their names and fields stay as they are.
"""

from ._checkpoint.public_names import _new as _new  # Pickles make each instance through this.
from ._transforms.first_order.adan import proximal_descent
from ._transforms.objective.sam import gsam_ascent, gsam_descent
from ._transforms.stages.scaling import negate_if
from ._transforms.stages.weights import sync_slow_weights
from ._wrappers.grafting import match_length
from ._wrappers.spikes import check_spikes

__all__ = [
    "check_spikes",
    "gsam_ascent",
    "gsam_descent",
    "match_length",
    "negate_if",
    "proximal_descent",
    "sync_slow_weights",
]
