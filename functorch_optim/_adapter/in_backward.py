"""Stepping each parameter during the backward pass, and freeing its gradient."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from .._compat.lightning_closure import is_clipped_by_lightning
from .._compat.torch_private import after_backward, forget_scaler
from .._engine.engine import PartialStep
from .._engine.sizing import PACK_BELOW
from .._plan.builder import stages_without_leaves
from .._plan.stage import Stage
from .._rule.roles import Ascent
from .._rule.transformation import GradientTransformation
from .._trees.leaves import is_dtensor
from .._trees.shards import has_other_ranks
from .agreement import why_leaves_mix
from .freed import FreedGradient
from .groups.params import params_of
from .groups.values import Source
from .state.adapter import AdapterState
from .state.evaluation import require_train_mode
from .streams import GradientStreams

# Gradients wait until they are this fraction of all values, because each call has a fixed cost.
BUCKETS = 32
_DROP = "Drop step_in_backward."
_alive: weakref.WeakSet["BackwardSteps"] = weakref.WeakSet()


def _why_not(stage: Stage) -> str | None:
    rule = stage.rule
    if stage.plain is not None:
        return f"is a {stage.plain.description}, which takes whole trees"
    if rule.needs_value:
        return "reads the loss, which only step() is given"
    if isinstance(rule, Ascent):
        return "needs all gradients before it moves a weight"
    if rule.sums and not rule.sums_per_leaf:
        return "sums over all parameters, which needs all gradients first"
    return why_leaves_mix(stage)


def check_chain(tx: GradientTransformation, pipeline: object) -> None:
    if pipeline is not None:
        raise ValueError(
            f"A pipeline's schedule adds up and scales the gradients of several passes. {_DROP}"
        )
    for stage in stages_without_leaves(tx):
        if (reason := _why_not(stage)) is not None:
            raise ValueError(
                f"step_in_backward steps a few parameters at a time, but {stage.title} {reason}. "
                "Drop one of the two. fo.clip and fo.clip_by_block_rms need no other parameter."
            )


def check_averaged(params: Sequence[Any]) -> None:
    """FSDP2 calls the hooks once it has averaged the gradients. DDP or a loop does that later."""
    if not (params and has_other_ranks()):
        return
    sizes = [param.device_mesh.size() if is_dtensor(param) else 0 for param in params]
    if 0 in sizes or max(sizes) < torch.distributed.get_world_size():
        raise ValueError(
            "With several ranks, step_in_backward needs FSDP2 around all parameters and over all "
            "ranks. Under DDP, each rank would step before the gradients are averaged. "
            f"Call fully_shard before you build the optimizer. Otherwise: {_DROP}"
        )


def refuse_lightnings_clip(closure: object) -> None:
    """A `FreedGradient` would refuse it too, but only after the first step."""
    if is_clipped_by_lightning(closure):
        raise ValueError(
            "With step_in_backward, no gradient is left for Lightning to clip. Drop "
            "gradient_clip_val. fo.clip and fo.clip_by_block_rms work in the chain."
        )


def take_over(optimizer: torch.optim.Optimizer, adapter: AdapterState) -> None:
    """Keep the hooks of older optimizers from stepping this one's parameters."""
    for steps in list(_alive):
        steps.yield_to(adapter, params_of(optimizer.param_groups))


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def _weakly(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """A hook that does not keep the method's object alive."""
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if (call := reference()) is not None:
            call(tensor)

    return hook


@dataclasses.dataclass
class _Bucket:
    """Parameters whose gradients are complete, and wait to be stepped together."""

    params: list[Tensor] = dataclasses.field(default_factory=list)
    size: int = 0

    def add(self, param: Tensor) -> None:
        self.params.append(param)
        self.size += param.numel()

    def take_all(self) -> list[Tensor]:
        params = self.params
        self.params = []
        self.size = 0
        return params


class BackwardSteps:
    """One optimizer's hooks, and how far its present step has come. The hooks go when it does.

    While a newer optimizer has a parameter, they leave its gradient for `step()`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, adapter: AdapterState) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._adapter = adapter
        self._handles: list[RemovableHandle] = []
        self._hooked: list[int] = []
        self._bucket_size = 0
        self._lock = threading.RLock()  # Each GPU has a thread of its own in a backward pass.
        # For each newer optimizer, the identities of its parameters.
        self._newer = weakref.WeakKeyDictionary[AdapterState, set[int]]()
        self._marked: list[Tensor] = []  # Each of these has a `FreedGradient`.
        self._markers: dict[tuple[Any, ...], FreedGradient] = {}
        _alive.add(self)
        self.forget()
        weakref.finalize(self, _remove, self._handles)
        self.hook(optimizer)

    def forget(self) -> None:
        self.unmark()
        self._streams = GradientStreams()
        self._arrived: set[int] = set()
        self._stepped: set[int] = set()
        # Small parameters wait by themselves, because a call for one takes its whole pack.
        self._small = _Bucket()
        self._large = _Bucket()
        self._settings: dict[Source, Any] = {}
        # The callbacks that backward passes have yet to run. A pass that raises drops its own.
        self._endings: list[weakref.ref[Callable[[], None]]] = []
        self._adapter.is_within_a_step = False

    def yield_to(self, adapter: AdapterState, params: Sequence[Tensor]) -> None:
        if adapter is not self._adapter:
            self._newer[adapter] = set(map(id, params))

    def hook(self, optimizer: torch.optim.Optimizer) -> None:
        """Follow the parameters that are trained now. Any other is left to `finish`."""
        params = params_of(optimizer.param_groups)
        params = [p for p in params if p.requires_grad and p.is_leaf and not is_lazy(p)]
        if list(map(id, params)) == self._hooked:
            return
        check_averaged(params)
        _remove(self._handles)
        arrive = _weakly(self._arrive)
        unmark = _weakly(self.unmark)
        for param in params:
            self._handles.append(param.register_hook(unmark))  # type: ignore[no-untyped-call]
            self._handles.append(param.register_post_accumulate_grad_hook(arrive))  # type: ignore[no-untyped-call]
        self._hooked = list(map(id, params))
        self._bucket_size = sum(param.numel() for param in params) // BUCKETS

    def _mark(self, optimizer: torch.optim.Optimizer) -> None:
        """Make any use of the freed gradients raise, from the end of a backward pass on."""
        self._marked = [p for p in params_of(optimizer.param_groups) if id(p) in self._stepped]
        for param in self._marked:
            form = param.shape, param.dtype, param.device
            if form not in self._markers:
                self._markers[form] = FreedGradient.like(param)
            param.grad = self._markers[form]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unmark(self, _: Tensor | None = None) -> None:
        """This also runs before any gradient is accumulated, which must not be added to a mark."""
        with self._lock:
            while self._marked:
                param = self._marked.pop()
                if isinstance(param.grad, FreedGradient):
                    param.grad = None

    @property
    def _was_interrupted(self) -> bool:
        return any(ending() is None for ending in self._endings)

    def require_no_open_step(self, action: str) -> None:
        if self._stepped and not self._was_interrupted:
            raise ValueError(
                f"With step_in_backward, the backward pass has already stepped the weights, so "
                f"{action} comes too late. Call optimizer.step() after each backward pass."
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _arrive(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or any(id(param) in ids for ids in self._newer.values()):
            return
        with self._lock:
            self.unmark()
            if self._was_interrupted:  # The loop has skipped that batch.
                self.forget()
            if id(param) in self._arrived:
                if id(param) in self._stepped:
                    param.grad = None
                raise ValueError(
                    "With step_in_backward, a parameter got a second gradient before step(). To "
                    "accumulate, wrap the chain in fo.multi_steps and call step() after each "
                    "backward pass. To checkpoint tied weights, pass use_reentrant=False. If "
                    "a torch optimizer has taken this one's place, delete this one."
                )
            if not self._arrived:
                require_train_mode(optimizer)
                check_averaged([p for p in params_of(optimizer.param_groups) if p.requires_grad])
            self._arrived.add(id(param))
            self._streams.note(param)
            if not (self._small.params or self._large.params):
                self._step_at_the_end()
            bucket = self._small if param.numel() < PACK_BELOW else self._large
            bucket.add(param)
            if bucket.size >= self._bucket_size:
                self._step(bucket.take_all())

    def _step_at_the_end(self) -> None:
        def ending() -> None:
            with self._lock:
                self._step(self._large.take_all() + self._small.take_all())
                if (optimizer := self._optimizer()) is not None:
                    self._mark(optimizer)
            self._endings = [other for other in self._endings if other is not reference]

        reference = weakref.ref(ending)
        self._endings.append(reference)
        after_backward(ending)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, params: Sequence[Tensor]) -> None:
        optimizer = self._optimizer()
        if not params or optimizer is None:
            return
        self.unmark()
        chosen = set(map(id, params))
        flags = [id(param) in chosen for param in params_of(optimizer.param_groups)]
        is_first = not self._stepped
        with self._streams.joined(params):
            self._adapter.step(optimizer, {}, partial=PartialStep(flags, is_last=False))
        if is_first:
            self._settings = self._adapter.current(optimizer).settings()
        self._stepped |= chosen
        for param in params:
            param.grad = None

    def finish(self, optimizer: torch.optim.Optimizer) -> None:
        """Step the parameters that no backward pass has, and advance the whole tree's state."""
        self.unmark()
        params = params_of(optimizer.param_groups)
        rest = [id(param) not in self._stepped for param in params]
        problem = self._problem(optimizer, [p for p in params if id(p) in self._stepped])
        with self._streams.joined(params):
            self._adapter.step(optimizer, {}, partial=PartialStep(rest, is_last=True))
        self.forget()
        for param in params:  # As after any step in backward, a loop needs no zero_grad.
            param.grad = None
        self.hook(optimizer)
        if problem is not None:
            raise ValueError(
                f"With step_in_backward, the backward pass steps the weights. {problem}"
            )

    def _problem(self, optimizer: torch.optim.Optimizer, stepped: Sequence[Tensor]) -> str | None:
        """What a loop has done after the backward pass, in the belief that the step was to come."""
        if forget_scaler(optimizer):
            return "So they took a GradScaler's scaled gradients. Use bf16, and no scaler."
        if any(param.grad is not None for param in stepped):
            return f"So a gradient that was set after it had no effect. {_DROP}"
        now = self._adapter.current(optimizer).settings()
        for source, before in self._settings.items():
            if now.get(source, before) != before:
                return f"So the new {source.key!r} came too late. Set it before the backward pass."
        return None
