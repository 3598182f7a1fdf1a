"""The three ways to run a transformation, behind one interface."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._adapter.optimizer import Optimizer
from .._engine.step import make_step
from .._rule.transformation import GradientTransformation, State
from .._step.checkpoint import load_state_dict, state_dict
from .._step.updates import apply_updates
from .._trees.leaves import Leaves, leaves_of, pair
from .._trees.structure import Tree, map_tensors


def copied(tree: Tree) -> Tree:
    """A copy with the same strides, where `clone` would close the gaps of a sliced tensor."""

    def copy(tensor: Tensor) -> Tensor:
        if 0 in tensor.stride():
            return tensor.detach().clone()
        like = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return like.copy_(tensor.detach())

    return map_tensors(copy, tree)


def gradient(params: Tree, step: int) -> Tree:
    """It depends on the weights and the step. At every third step one leaf has none."""
    leaves = leaves_of(params)
    count, grads = len(leaves.names), list[Tensor | None]()
    for i, weights in enumerate(leaves.tensors):
        absent = count > 1 and step % 3 == 2 and i == step // 3 % count
        if absent or not weights.is_floating_point():
            grads.append(None)
        else:
            # Flat enough that rounding errors do not grow, and unlike in every leaf and element.
            wave = torch.arange(weights.numel(), device=weights.device).view(weights.shape)
            wave = torch.sin(wave.to(torch.float32) * 0.7 + (step + 2.3 * i + 0.4))
            grads.append((wave + 0.1 * weights.detach().tanh()).to(weights.dtype))
    return leaves.tree(grads)


class Run(ABC):
    """A transformation that is being run on its own copy of some parameters."""

    def __init__(
        self, tx: GradientTransformation, params: Tree, compile: bool, extras: Mapping[str, Any]
    ) -> None:
        self.tx, self.params, self.compile, self.extras = tx, copied(params), compile, extras
        self.steps = 0

    def advance(self, steps: int) -> "Run":
        for _ in range(steps):
            self.step(gradient(self.params, self.steps))
        return self

    def step(self, grads: Tree) -> None:
        self._step(grads)
        self.steps += 1

    def gradient_at(self, params: Tree) -> Tree:
        return gradient(params, self.steps)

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
        extras = {"grad_fn": self.gradient_at, **self.extras}
        return self.tx.update(grads, self.state, self.params, **extras)

    def _step(self, grads: Tree) -> None:
        updates, self.state = self.update(grads)
        self.params = apply_updates(self.params, updates)

    def checkpoint(self) -> dict[str, Any]:
        return state_dict(self.tx, self.state)

    def load(self, checkpoint: dict[str, Any]) -> None:
        self.state = load_state_dict(self.tx, checkpoint, self.params)


class InPlaceRun(PureRun):
    """`make_step`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._in_place = make_step(self.tx, compile=self.compile)

    def _step(self, grads: Tree) -> None:
        extras = {"grad_fn": self.gradient_at, **self.extras}
        self.params, self.state = self._in_place(grads, self.state, self.params, **extras)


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
            tensors=[nn.Parameter(w, w.is_floating_point()) for w in leaves.tensors]
        )
        self._optimizer = Optimizer(
            self._leaves.tensors, self.tx, compile=self.compile, module=_Model(self._leaves)
        )

    def _step(self, grads: Tree) -> None:
        pending = [grads]

        def closure() -> None:
            given = pair(
                self._leaves, pending.pop() if pending else self.gradient_at(self.params), ""
            )
            for param, grad in zip(self._leaves.tensors, given, strict=True):
                param.grad = grad

        self._optimizer.step(closure, **self.extras)

    def checkpoint(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(checkpoint)
