"""`Rule`: a transformation that is written once, for one leaf."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import torch
from torch import Tensor

from .branching import branched
from .fields import Checked, attributes_of
from .scalars import Copies, Scalars, Unavailable
from .transformation import GradientTransformation

LeafState: TypeAlias = dict[str, Tensor]
Stepped: TypeAlias = tuple[Tensor, LeafState]
Role: TypeAlias = (
    Literal["optimizer", "decay", "rate", "weights", "constraint"]
    | Literal["ascent", "gate", "rounding", "comparison"]
    | None
)
INCOMING = "incoming"  # A comparison finds the earlier update under this key of its `state`.

_READ_FROM_SCALARS: Any = Unavailable(
    "A rule read a hyperparameter from `self`, which misses schedules, groups and schedulers. "
    "Read it from the scalars instead: `s.name`."
)


class _Formulas(dict[Hashable, Any]):
    """The graphs of one class's hooks, by its options. They are freed with the class."""

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a class from a notebook with all its attributes."""
        return _Formulas, ()


@dataclass(frozen=True, eq=False)
class Rule(Checked, GradientTransformation):
    """A transformation written once, for one leaf, which gives one result however it is run.

    Subclass it as a frozen dataclass, and override the hooks that you need. A step calls
    `prepare`, `measure`, `scalars` and `update_leaf`, in that order. There are three kinds of
    field:

    - One annotated `fo.Hyper` is a hyperparameter. Hooks read it from their `Scalars`.
    - One called `mask` limits the rule to some leaves. Any other that is annotated `fo.Mask`
      reaches the hooks as a scalar, which is 1 for the leaves that it selects and 0 for the rest.
    - Any other is an option. Hooks read it from `self`.

    Its hooks run as Python at each step. To have them fused, decorate it with `fo.traceable`.

    Examples:
        >>> @dataclasses.dataclass(frozen=True)
        ... class soft_sign(fo.Rule):
        ...     softness: fo.Hyper = 1.0
        ...
        ...     def update_leaf(self, grad, state, param, s):
        ...         return grad / (grad.abs() + s.softness), {}
        >>> tx, grads = soft_sign(), torch.tensor([1.0, -3.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 0.5000, -0.7500])
    """

    role: ClassVar[Role] = None
    """What the rule is to the checks of its chain's order: `"optimizer"` normalises the gradient,
    `"decay"` adds weight decay, `"rate"` owns `lr` and negates, `"weights"` reads the new weights,
    and `"constraint"` also keeps them in a set. The subclasses `fo.Gate`, `fo.Ascent`,
    `fo.Rounding` and `fo.Comparison` have roles of their own, which no other rule may set."""
    elementwise: ClassVar[bool] = True
    """Whether hooks may be given slices of a leaf, or many leaves packed together. The engine
    verifies this before it relies on it. False keeps each leaf whole without a check."""
    takes_stacks: ClassVar[bool] = False
    """Whether whole leaves of one shape should pass through the leaf hooks together, under `vmap`.
    That pays where matrix products take most of the time. Such hooks are not compiled."""
    branch_scalars: ClassVar[tuple[str, ...]] = ()
    """Names of values from `scalars` that `update_leaf` reads as Python bools, to do costly work on
    some steps only. Under `vmap`, `grad` or your own `torch.compile`, every branch runs and the
    results are selected. In place, such a rule takes whole leaves and is not compiled."""
    leaf_scalars: ClassVar[Mapping[str, float]] = {}
    """Scalar state of each leaf, with its first values. An `int` is stored as an integer. One
    whose name begins with `metrics/` is reported by `fo.metrics`, for each leaf."""
    tree_scalars: ClassVar[Mapping[str, float]] = {}
    """Scalar state of the whole tree, with its first values."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """The tree scalars that `fo.metrics` reports."""
    reports_skipped: ClassVar[bool] = False
    """Whether the rule's metrics come from the step's sums alone, so that they can also show a step
    that a gate has skipped. No hook may read them."""
    sums: ClassVar[tuple[str, ...]] = ()
    """Names for the sums of the tensors that `measure` returns."""
    sums_per_leaf: ClassVar[bool] = False
    """Whether each sum spans one leaf, and not the tree."""
    leaf_options: ClassVar[tuple[str, ...]] = ()
    """Options that only the leaf hooks read. A param group may set them for its own leaves. If one
    is annotated `fo.Mask`, it `is True` in the hooks of just the leaves that it selects."""
    needs_grad: ClassVar[bool] = True
    """False also runs the rule on a leaf without a gradient, with zeros for `grad` and with
    `s.has_grad` at 0. Such a leaf stays where it is, unless `scalars` returns `has_grad` as 1."""
    needs_value: ClassVar[bool] = False
    """Whether the hooks read `s.value`: the loss, from the step's `value=` or from its closure."""
    on_sparse: ClassVar[Literal["dense", "rows", "lazy"]] = "dense"
    """How an elementwise rule takes a sparse gradient. `"dense"` fills in zeros. `"rows"` promises
    that a zero gradient gives a zero update, zero terms and unchanged state, so that the other rows
    can be left out. `"lazy"` leaves them out although that changes the result. A subclass with leaf
    hooks of its own must say so anew."""
    takes_complex: ClassVar[bool | None] = None
    """Whether the hooks may get a complex leaf, as pairs of reals along a last axis. `None` allows
    that if the rule is elementwise."""
    raw_param: ClassVar[bool] = False
    """Whether `measure` and `update_leaf` get `param` in its own dtype, not in at least float32."""
    scratch_keys: ClassVar[tuple[str, ...]] = ()
    """Entries of `state` that an ascent hands to the later rules that list the same keys. Each is
    a tensor like the gradient, is zero at the start of a step, and is never saved."""
    needs_uniform: ClassVar[bool] = False
    """Whether the leaf hooks read `s.uniform`: a random number in [0, 1) for each element. It is a
    function of the option `seed`, if there is one, the step, the leaf's name and the position."""
    residual_key: ClassVar[str | None] = None
    """An entry of `state` that holds what a half-precision weight lacks. The stages before this one
    get their `param` with it added."""
    anchor_keys: ClassVar[tuple[str, ...]] = ()
    """Copies of the weights from which the rule measures its progress. They move along with the
    errors of a `fo.Rounding`, so that their distance from `param` holds only the updates."""

    # Only guesses that change no update rest on this: the order checks, and an unknown shape.
    _is_builtin: ClassVar[bool] = True
    _formulas: ClassVar[_Formulas] = _Formulas()

    if TYPE_CHECKING:  # Otherwise mypy sees no __init__ in a dataclass without fields.

        def __init__(self) -> None: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._is_builtin = cls.__module__.startswith("functorch_optim._")
        cls._formulas = _Formulas()
        if {"measure", "update_leaf"} & vars(cls).keys() and "on_sparse" not in vars(cls):
            cls.on_sparse = "dense"
        _check_traits(cls)
        _check_role(cls)

    def init_leaf(self, param: Tensor) -> dict[str, Tensor]:
        """The first state of a leaf: tensors of any shape and dtype, which they then keep.

        The keys, shapes and dtypes may depend on the leaf's shape. To learn them, the plan also
        calls this with a meta tensor. Raise `ValueError` to refuse a leaf.

        Args:
            param: The leaf, in at least float32.
        """
        return {}

    def init_leaf_scalars(self, name: str) -> Mapping[str, float]:
        """The first values of `leaf_scalars`, if they depend on an option or on the leaf.

        Args:
            name: The leaf's name, with a namedtuple's fields by position.
        """
        return self.leaf_scalars

    def init_tree_scalars(self) -> Mapping[str, float | Tensor]:
        """What takes the place of `tree_scalars`, if a first value depends on an option."""
        return self.tree_scalars

    def exact_keys(self) -> tuple[str, ...]:
        """The entries of `state` that `fo.compress_state` must leave as they are.

        Name those that the rule subtracts from something nearly equal. Any entry that is made from
        the weights stays exact without being named.
        """
        return ()

    def prepare(self, s: Scalars) -> dict[str, Tensor]:
        """Compute the scalars that `measure` needs. Few rules have any.

        Args:
            s: The hyperparameters and the scalar state.
        """
        return {}

    def measure(
        self, grad: Tensor, state: dict[str, Tensor], param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        """Return one tensor for each name in `sums`.

        The executor adds up its elements over the tree, or over each leaf, and across ranks.

        Args:
            grad: The leaf's update from the stage before.
            state: The leaf's state before this step.
            param: The leaf's weights before this step.
            s: The hyperparameters, the scalar state and what `prepare` returned.
        """
        return ()

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        """Compute scalars for `update_leaf`, in float64, once a step for all leaves.

        One that is named like scalar state becomes the new state. One named `lr` is what
        `fo.metrics` reports as the rate.

        Args:
            s: All that `measure` had, and the sums.
        """
        return {}

    def update_leaf(
        self, grad: Tensor, state: dict[str, Tensor], param: Tensor, s: Scalars
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the leaf's update and the state entries that changed. Write to no argument.

        Args:
            grad: The leaf's update from the stage before.
            state: The leaf's state before this step.
            param: The leaf's weights before this step.
            s: All that `scalars` had and what it returned, in the dtype of `grad`.
        """
        return grad, {}

    def eval_leaf(self, state: dict[str, Tensor], param: Tensor, s: Scalars) -> Tensor | None:
        """Return the weights to evaluate with, if they are not `param`.

        Args:
            state: The leaf's state.
            param: The weights that are being trained.
            s: Only the leaf's scalar state.
        """
        return None

    def _sign(self) -> int | None:
        """For the order checks: -1 if the rule negates its input, 1 if not, `None` if unknown."""
        if self.role == "rate":
            return -1
        return 1 if self._is_builtin or (self.role and "lr" not in self._fields) else None

    def _with(self, changes: Mapping[str, Any]) -> Self:
        changed = object.__new__(type(self))
        for name, value in {**attributes_of(self), **changes}.items():
            object.__setattr__(changed, name, value)
        return changed


def _check_role(cls: type[Rule]) -> None:
    """A step goes by the class, so a plain rule with such a role would be an ordinary stage."""
    if cls.role not in ("ascent", "gate", "rounding", "comparison"):
        return
    needed = cls.role.capitalize()
    for base in cls.__mro__:
        if (base.__module__, base.__name__) == (f"{__package__}.roles", needed):
            return
    raise TypeError(
        f"{cls.__name__} sets role = {cls.role!r}. Remove that, and make it a subclass of "
        f"fo.{needed}."
    )


def _check_traits(cls: type[Rule]) -> None:
    if sum(field.traits.off_at_zero for field in cls._fields.values()) > 1:
        raise TypeError(f"{cls.__name__} has two fields that are off_at_zero. Keep one.")
    for name, field in cls._fields.items():
        traits = field.traits
        if (traits.zeroed_by_mask or traits.with_next) and not field.is_hyperparameter:
            raise TypeError(
                f"{cls.__name__}: zeroed_by_mask and with_next are for hyperparameters. "
                f"Annotate {name!r} as Annotated[fo.Hyper, ...]."
            )


def options_only(rule: Rule) -> Rule:
    """A copy whose hyperparameters and masks cannot be read: all that a kernel may depend on."""
    if torch.compiler.is_compiling():
        return rule
    hidden = [n for n, field in rule._fields.items() if not field.is_option]
    selected = [n for n in rule.leaf_options if getattr(rule, n) is True]
    return rule._with({n: _READ_FROM_SCALARS for n in hidden if n not in selected})


def run_update(rule: Rule, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
    """Call `update_leaf`, with its `branch_scalars` decided."""
    if not rule.branch_scalars:
        return rule.update_leaf(grad, dict(state), param, s)
    return branched(
        lambda s: rule.update_leaf(grad, dict(state), param, s), rule.branch_scalars, s, state
    )


def advance_leaf(
    rule: Rule, grad: Tensor, state: LeafState, param: Tensor, s: Scalars, on: Tensor | None
) -> Stepped:
    """Run `update_leaf`. Shapes and dtypes stay the same, and so does the state where not `on`."""
    update, changed = run_update(rule, grad, state, param, s)
    if update.dtype is not grad.dtype:
        update = update.to(grad.dtype)
    if update.shape != grad.shape:
        update = update.expand(grad.shape)
    if not changed:
        return update, changed
    check_entries(rule, state, changed)
    kept = {}
    for key, new in changed.items():
        old = state[key]
        if new is not old:
            new = new if new.dtype == old.dtype else new.to(old.dtype)
            kept[key] = new if on is None else torch.where(on, new, old)
    return update, kept


def check_entries(rule: Rule, state: Mapping[str, Any], changed: LeafState) -> None:
    """Check what `update_leaf` has returned against the old state, or against its specs."""
    for key, new in changed.items():
        if key == INCOMING and rule.role == "comparison" and new is not state.get(key):
            problem = f"the entry {key!r}, which it may only read."
        elif key in rule.scratch_keys and rule.role != "ascent" and new is not state.get(key):
            problem = (
                f"the scratch entry {key!r}, which only an ascent may write. "
                "Keep what must last in the state from init_leaf."
            )
        elif key not in state or new.shape != state[key].shape:
            problem = (
                f"state {key!r} that init_leaf did not create in that shape. "
                "State must keep its keys and shapes."
            )
        else:
            continue
        raise ValueError(f"{type(rule).__name__}.update_leaf returned {problem}")


def has_scalar_hooks(rule: Rule) -> bool:
    return type(rule).prepare is not Rule.prepare or type(rule).scalars is not Rule.scalars


def call_scalar_hook(rule: Rule, hook: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Call `prepare` or `scalars`."""
    return dict(getattr(rule, hook)(Copies(values)))


def given_keys(rule: Rule) -> tuple[str, ...]:
    """The entries of `state` that are like the gradient, and that `init_leaf` does not make."""
    return (*rule.scratch_keys, INCOMING) if rule.role == "comparison" else rule.scratch_keys
