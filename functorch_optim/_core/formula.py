"""The hooks through which a stage states its formulas, for one leaf at a time."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NoReturn, Self, TypeAlias

import torch
from torch import Tensor

from .fields import Checked

LeafState: TypeAlias = dict[str, Tensor]
Stepped: TypeAlias = tuple[Tensor, LeafState]
Role: TypeAlias = Literal["optimizer", "decay", "rate", "weights", "ascent", "gate"] | None


class Scalars:
    """The numbers that a rule's hooks read as attributes: `s.lr`, `s.betas`, `s.step`.

    It holds the rule's hyperparameters, its scalar state, its sums and what its earlier hooks
    returned. Each is a tensor that broadcasts, so write formulas without Python branches.
    """

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Any:
        if name in self._values:
            return self._get(name)
        if name + ".0" not in self._values:
            raise AttributeError(f"No scalar {name!r}. This hook has: {', '.join(self._values)}.")
        return tuple([self._get(key) for key in self._values if key.startswith(name + ".")])

    def _get(self, name: str) -> Any:
        return self._values[name]


class Unavailable:
    """Stands in for a value that a hook must not use, and says why if it does."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(self.reason)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lt__ = __gt__ = __iter__ = _refuse
    __bool__ = __float__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, cls)]
        return found[0]._refuse() if found else NotImplemented


_READ_FROM_SCALARS: Any = Unavailable(
    "A rule read a hyperparameter from `self`, which misses schedules, groups and schedulers. "
    "Read it from the scalars instead: `s.name`."
)


class Formula(Checked):
    """The half of `Rule` that the runners call. Every hook has a default that does nothing."""

    role: ClassVar[Role] = None
    """What the order checks take the stage for: `"optimizer"` if it normalises the gradient,
    `"decay"`, `"rate"` if it owns `lr` and negates, or `"weights"` if it reads the new weights."""
    elementwise: ClassVar[bool] = True
    """False if a hook needs the leaf whole and in its shape. It is then never packed or sharded."""
    leaf_scalars: ClassVar[Mapping[str, float]] = {}
    """Scalar state of each leaf, with its first values. An `int` is stored as an integer."""
    tree_scalars: ClassVar[Mapping[str, float]] = {}
    """Scalar state of the whole tree, with its first values."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """The tree scalars that `fo.metrics` reports."""
    sums: ClassVar[tuple[str, ...]] = ()
    """Names for the sums of the terms that `measure` returns."""
    sums_per_leaf: ClassVar[bool] = False
    """Whether each sum spans one leaf, and not the tree."""
    leaf_options: ClassVar[tuple[str, ...]] = ()
    """Options that only the leaf hooks read. A param group may set them for its own leaves."""

    # A field that takes a leaf out of the stage while it is a plain 0 or False.
    _switch: ClassVar[str | None] = None
    # A hyperparameter that a false mask sets to 0. Without one, the mask takes the leaf out.
    _mask_zeroes: ClassVar[str | None] = None
    # Param-group keys that differ from the field's name.
    _keys: ClassVar[Mapping[str, str]] = {}
    # Options that only set the first state, and so stay out of the param groups.
    _unlisted: ClassVar[tuple[str, ...]] = ()
    # Hyperparameters that feed tree scalars, and so cannot differ between leaves.
    _uniform: ClassVar[tuple[str, ...]] = ()
    # Hyperparameters whose value at the next step is wanted too, as `next_<name>`.
    _looks_ahead: ClassVar[tuple[str, ...]] = ()
    # Leaf tensors that live from SAM's first pass to its second.
    _scratch: ClassVar[tuple[str, ...]] = ()
    # Whether hooks get the parameter in its own dtype.
    _raw_param: ClassVar[bool] = False
    # The scalar by which `update_leaf` multiplies, if that is all it does.
    _factor: ClassVar[str | None] = None
    # For a gate: the tree scalar that counts the steps on which it opened.
    _clock: ClassVar[str] = ""
    # For a gate: whether a leaf without a gradient can still be stepped.
    _fills_gaps: ClassVar[bool] = False

    def init_leaf(self, param: Tensor) -> LeafState:
        """The first state of a leaf. `param` is at least float32."""
        return {}

    def prepare(self, s: Scalars) -> dict[str, Tensor]:
        """Scalars that `measure` needs. Few rules have any."""
        return {}

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        """One term a value for each name in `sums`. The runner adds them up."""
        return ()

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        """Scalars for `update_leaf`, in float64. One named like scalar state becomes that state."""
        return {}

    def update_leaf(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, LeafState]:
        """The leaf's update and the state entries that changed. It must write to no argument."""
        return grad, {}

    def eval_leaf(self, state: LeafState, param: Tensor, s: Scalars) -> Tensor | None:
        """The weights to evaluate with, if not `param`. Here `s` holds only the leaf's scalars."""
        return None

    def _first_leaf_scalars(self, name: str) -> Mapping[str, float]:
        return self.leaf_scalars

    def _first_tree_scalars(self) -> Mapping[str, float]:
        return self.tree_scalars

    def _refusal(self, param: Tensor) -> str | None:
        """Why this parameter cannot go through the stage."""
        return None

    def _measures_norm(self) -> bool:
        """Whether the only sum is that of the squares of the gradient, over the tree."""
        return False

    def _period(self) -> int:
        """For an ascent: it perturbs on the steps whose count is a multiple of this."""
        return 1

    def _negates(self) -> bool:
        return self.role == "rate"

    def _with(self, changes: Mapping[str, Any]) -> Self:
        changed = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(changed, name, value)
        return changed

    def _structure(self) -> Self:
        """A copy without hyperparameters or masks: all that a kernel may depend on."""
        if torch.compiler.is_compiling():
            return self
        fields = self._fields.items()
        return self._with({n: _READ_FROM_SCALARS for n, f in fields if f.live or is_mask(n)})


def is_mask(field_name: str) -> bool:
    return field_name.endswith("mask")


def advance_leaf(
    formula: Formula, grad: Tensor, state: LeafState, param: Tensor, s: Scalars, on: Tensor | None
) -> tuple[Tensor, LeafState]:
    """Run `update_leaf`. The state keeps its dtypes, and stands still where `on` is false."""
    update, changed = formula.update_leaf(grad, state, param, s)
    kept = {}
    for key, new in changed.items():
        if key not in state or new.shape != state[key].shape:
            raise ValueError(
                f"{type(formula).__name__}.update_leaf returned state {key!r} that init_leaf did "
                "not create in that shape. State must keep its keys and shapes."
            )
        old = state[key]
        new = new if new.dtype == old.dtype else new.to(old.dtype)
        kept[key] = new if on is None else torch.where(on, new, old)
    return update, kept
