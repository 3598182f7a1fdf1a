"""What the wrappers share."""

from dataclasses import dataclass

from .._plan.builder import Composite, stages_without_leaves
from .._plan.order import check_early
from .._rule.fields import Checked
from .._rule.transformation import GradientTransformation, require_transformation


def check_built(tx: GradientTransformation) -> None:
    check_early(stages_without_leaves(tx))


@dataclass(frozen=True)
class Wrapper(Checked, Composite):
    """A transformation that edits the stages of one other. It is checked when it is built."""

    tx: GradientTransformation

    def __post_init__(self) -> None:
        require_transformation(type(self).__name__, self.tx)
        super().__post_init__()
        check_built(self)
