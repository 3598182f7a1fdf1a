"""The four roles in which a step treats a rule specially, each as a subclass of `Rule`."""

from typing import ClassVar

from torch import Tensor

from .rule import Rule


class Gate(Rule):
    """A rule that decides on which steps `fo.gated` runs the transformation inside it.

    Its `scalars` returns `open`: 1 to run that on the gate's output, and 0 to skip the step. With
    SAM inside, the gate sees both gradients, and the second time `s.was_open` is its first answer.
    See `fo.gated` for an example.
    """

    role = "gate"
    gate_clock: ClassVar[str] = "open_steps"
    """The state key that counts the steps on which the gate has opened."""
    confidential_while: ClassVar[str | None] = None
    """A tree scalar. While it is not 0, the chain's state is refused to checkpoints."""

    def most_skips(self) -> int | None:
        """Return how many skipped steps in a row show that a run is lost, if any number does.

        An in-place step then raises soon after. The gate must count its skipped steps in a tree
        scalar called `skipped_steps`.
        """
        return None


class Ascent(Rule):
    """A rule whose update is the offset at which the gradient is taken again, as in `fo.sam`.

    Its hooks can read the step count as `s.count`. It alone may write its `scratch_keys`.

    Examples:
        >>> class one_step_uphill(fo.Ascent):
        ...     def update_leaf(self, grad, state, param, s):
        ...         return grad, {}
        >>> tx, w = fo.chain(one_step_uphill(), fo.sgd(0.25)), torch.tensor(1.0)
        >>> tx.update(2 * w, tx.init(w), w, value_fn=torch.square)[0]
        tensor(-1.5000)
    """

    role = "ascent"

    def ascent_due(self, count: Tensor) -> Tensor | None:
        """Return whether this step takes a second gradient. `None` means always.

        Args:
            count: The number of steps so far, as an integer tensor.
        """
        return None


class Rounding(Rule):
    """A rule that ends its chain, and leads the update to a weight that the dtype can hold.

    It gets `param` in its own dtype. The `anchor_keys` of earlier rules move along with what it
    adds to the update. `fo.stochastic_rounding` is such a rule.
    """

    role = "rounding"
    raw_param = True


class Comparison(Rule):
    """A rule that `fo.compared` runs after a transformation, with what entered that one.

    It finds that update as `state["incoming"]`, which it may only read. See `fo.compared` for an
    example.
    """

    role = "comparison"
