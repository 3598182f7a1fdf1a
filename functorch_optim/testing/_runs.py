"""The three ways to run a transformation, behind one interface."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._adapter.optimizer import Optimizer
from .._checkpoint.functional import load_state_dict, state_dict
from .._engine.step import make_step
from .._plan.builder import stages_without_leaves
from .._rule.numerics import promote
from .._rule.transformation import GradientTransformation, State
from .._step.asking import value_and_grads
from .._step.updates import apply_updates, detach
from .._trees.leaves import Leaves, by_name, leaves_of, pair
from .._trees.pairs import as_pairs, in_kind_of, is_inexact
from .._trees.structure import Tree, map_tensors
from .._wrappers.chain import chain


def may_climb(tx: GradientTransformation) -> GradientTransformation:
    """A stage that is checked by itself has no learning rate. Plain functions are never refused."""
    return tx if type(tx) is GradientTransformation else chain(tx, check=False)


def copied(tree: Tree) -> Tree:
    """A copy with the same strides, where `clone` would close the gaps of a sliced tensor."""

    def copy(tensor: Tensor) -> Tensor:
        if 0 in tensor.stride():
            return tensor.detach().clone()
        like = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return like.copy_(tensor.detach())

    return map_tensors(copy, tree)


def _wave(like: Tensor, phase: float) -> Tensor:
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    return torch.sin(places.to(torch.float32) * 0.7 + phase)


def _without_one(grads: list[Tensor | None], step: int) -> list[Tensor | None]:
    """At every third step one leaf has no gradient."""
    absent = step // 3 % len(grads) if len(grads) > 1 and step % 3 == 2 else None
    return [None if i == absent else grad for i, grad in enumerate(grads)]


def gradient(params: Tree, step: int) -> Tree:
    """It depends on the weights and the step."""

    def of_leaf(i: int, weights: Tensor) -> Tensor:
        # Flat enough that rounding errors do not grow, and unlike in every leaf and element.
        w = as_pairs(weights.detach())
        return in_kind_of(weights, (_wave(w, step + 2.3 * i + 0.4) + 0.1 * w.tanh()).to(w.dtype))

    leaves = leaves_of(params)
    grads = [of_leaf(i, w) if is_inexact(w) else None for i, w in enumerate(leaves.tensors)]
    return leaves.tree(_without_one(grads, step))


def loss(params: Tree) -> Tensor:
    """For a chain that reads the loss: a convex one, which takes many steps to minimise."""
    own = [promote(as_pairs(w)) for w in leaves_of(params).tensors if is_inexact(w)]
    terms = [
        (_wave(w, 2.0 * i + 1) * 2).exp() * (1 + (w - _wave(w, 2.3 * i)).square()).sqrt()
        for i, w in enumerate(own)
    ]
    return torch.stack([x.sum().to(own[0].device) for x in terms]).sum()


def _gradient_of_loss(params: Tree, step: int) -> Tree:
    leaves = leaves_of(detach(params))
    trained = [i for i, w in enumerate(leaves.tensors) if is_inexact(w)]
    return leaves.tree(_without_one(value_and_grads(loss, leaves, trained)[1], step))


class Run(ABC):
    """A transformation that is being run on its own copy of some parameters."""

    def __init__(
        self, tx: GradientTransformation, params: Tree, compile: bool, extras: Mapping[str, Any]
    ) -> None:
        self.tx, self.params, self.compile, self.extras = tx, copied(params), compile, extras
        self.steps, stages = 0, stages_without_leaves(tx)
        self.evaluates_loss = any(stage.needs == "objective" for stage in stages)
        self.reads_loss = self.evaluates_loss or any(stage.rule.needs_value for stage in stages)
        self.takes_examples = any(stage.needs == "examples" for stage in stages)

    def advance(self, steps: int) -> "Run":
        for _ in range(steps):
            self.step(self.gradient_at(self.params))
        return self

    def step(self, grads: Tree) -> None:
        self._step(grads)
        self.steps += 1

    def gradient_at(self, params: Tree) -> Tree:
        grads = (_gradient_of_loss if self.reads_loss else gradient)(params, self.steps)
        if self.takes_examples:
            return map_tensors(lambda g: torch.stack([g, g * -0.3, g * 1e-3]), grads)
        return grads

    def keywords(self) -> dict[str, Any]:
        """Those of a functional step."""
        of_loss = {"value": loss(self.params), "value_fn": loss} if self.reads_loss else {}
        return {"grad_fn": self.gradient_at, **of_loss, **self.extras}

    def resumed(self) -> "Run":
        """New objects that go on from this run's checkpoint, which has been through a file."""
        file = io.BytesIO()
        torch.save(self.checkpoint(), file)
        file.seek(0)
        twin = type(self)(self.tx, self.params, self.compile, self.extras)
        twin.load(torch.load(file, weights_only=True))
        twin.steps = self.steps
        return twin

    @abstractmethod
    def _step(self, grads: Tree) -> None: ...

    @abstractmethod
    def checkpoint(self) -> dict[str, Any]: ...

    @abstractmethod
    def load(self, checkpoint: dict[str, Any]) -> None: ...


class PureRun(Run):
    """`update` and `apply_updates`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state = self.tx.init(self.params)

    def update(self, grads: Tree) -> tuple[Tree, State]:
        return self.tx.update(grads, self.state, self.params, **self.keywords())

    def _step(self, grads: Tree) -> None:
        updates, self.state = self.update(grads)
        self.params = apply_updates(self.params, updates)

    def checkpoint(self) -> dict[str, Any]:
        return state_dict(self.tx, self.state)

    def load(self, checkpoint: dict[str, Any]) -> None:
        self.state = load_state_dict(self.tx, checkpoint, self.params)


class Unrolled:
    """A pure run as a function of its first weights and its gradients, which are dicts by name.

    They hold only floats, since `torch.func` differentiates nothing else.
    """

    def __init__(self, run: PureRun, steps: int) -> None:
        self._run, self._leaves = run, leaves_of(run.params)
        pairs = zip(self._leaves.names, self._leaves.tensors, strict=True)
        self.weights = {name: w for name, w in pairs if is_inexact(w)}
        self.grads: list[dict[str, Tensor]] = []
        for run.steps in range(steps):
            given = by_name(run.gradient_at(run.params), "grads")
            first = self.grads[0] if self.grads else given  # It stands in for a missing one.
            self.grads.append({n: first[n] if given[n] is None else given[n] for n in self.weights})

    def __call__(self, weights: Tree, grads: Tree, step: Any = None) -> dict[str, Tensor]:
        leaves = self._leaves
        params = leaves.tree(list(map(weights.get, leaves.names, leaves.tensors)))
        state = self._run.tx.init(params)
        for own in grads:
            tree = leaves.tree(list(map(own.get, leaves.names)))
            params, state = (step or self.step)(tree, state, params)
        return {name: w for name, w in by_name(params, "params").items() if name in weights}

    def step(self, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        run = self._run
        extras = {"value": loss(params), "value_fn": loss} if run.reads_loss else {}
        extras |= {"grad_fn": lambda _: grads, **run.extras}
        updates, state = run.tx.update(grads, state, params, **extras)
        return apply_updates(params, updates), state


class InPlaceRun(PureRun):
    """`make_step`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._in_place = make_step(may_climb(self.tx), compile=self.compile)

    def _step(self, grads: Tree) -> None:
        self.params, self.state = self._in_place(grads, self.state, self.params, **self.keywords())


class _Model(nn.Module):
    """Gives each parameter the names that it has in the tree: a namedtuple's field has two."""

    def __init__(self, leaves: Leaves) -> None:
        super().__init__()
        self._leaves = leaves

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for names, param in zip(self._leaves.all_names(), self._leaves.tensors, strict=True):
            # The position comes first, because a random stream goes by it.
            yield from [(name or "leaf", param) for name in dict.fromkeys(reversed(names))]


class AdapterRun(Run):
    """`Optimizer`, over parameters that share their memory with the tree."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        leaves = leaves_of(self.params)
        self._leaves = leaves._replace(
            tensors=[nn.Parameter(w, is_inexact(w)) for w in leaves.tensors]
        )
        self._optimizer = Optimizer(
            self._leaves.tensors,
            may_climb(self.tx),
            compile=self.compile,
            module=_Model(self._leaves),
        )

    def _step(self, grads: Tree) -> None:
        if self.takes_examples:
            examples = leaves_of(grads, are_grads=True)
            names = [name or "leaf" for name in examples.numbered or examples.names]
            by_name = dict(zip(names, examples.tensors, strict=True))
            self._optimizer.step(per_example_grads=by_name, **self.extras)
            return
        pending = [grads]

        def closure() -> Tensor | None:
            if self.evaluates_loss and not pending:  # A product with the Hessian needs a graph.
                self._optimizer.zero_grad()
                (value := loss(self._leaves.tree(self._leaves.tensors))).backward()  # type: ignore[no-untyped-call]
                return value.detach()
            given = pair(
                self._leaves, pending.pop() if pending else self.gradient_at(self.params), ""
            )
            for param, grad in zip(self._leaves.tensors, given, strict=True):
                param.grad = grad
            return loss(self.params) if self.reads_loss else None

        self._optimizer.step(closure, **self.extras)

    def checkpoint(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(checkpoint)
