"""The adapter: any chain as a `torch.optim.Optimizer`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .._checkpoint.functional import check_may_be_saved
from .._checkpoint.migrations.pickles import optimizer_attributes
from .._compat.torch_private import WatchingScalers, is_profiled, with_step_hooks
from .._plan.order import refuse_climbing
from .._rule.fields import Field, checked
from .._rule.transformation import GradientTransformation, State, require_transformation
from .adding import add_groups
from .agreement import held_elsewhere, on_device_of, planned_together
from .checkpoint.load import Load
from .checkpoint.report import LoadReport
from .checkpoint.save import completed, only_shown_state
from .closures.second_pass import Loop, Passes
from .groups.lost_decay import check_decay_is_kept
from .groups.params import Params, as_groups, module_of, params_of, with_lists
from .groups.ungrouped import UngroupedPlan
from .in_backward import BackwardSteps, check_chain, take_over
from .ranks import Peers, peers_of, shard_owned_state
from .reindex import reindex
from .state.adapter import AdapterState
from .state.evaluation import require_train_mode, set_mode
from .state.metrics import metrics_of
from .state.snapshot import pure_copy
from .stepping import point_to_the_option, take_step

# These keys of a pickle hold plain values, so that it names no private class.
_ARGUMENTS = "tx, module, compile"
_IN_BACKWARD = "step_in_backward"
_HAS_MULTIPLES = "follows fo.times"
_UNLISTED = "tree scalars, leaf scalars"
Loss = TypeVar("Loss")


class Optimizer(WatchingScalers, torch.optim.Optimizer):
    """A chain as a real `torch.optim.Optimizer`.

    `param_groups` show the chain's hyperparameters and are read at every step, so torch's
    schedulers work and a group's own value wins over the chain's. `state[p]` holds tensors under
    torch's keys.

    Args:
        params: A module, named parameters, parameters or param groups. Or a dict or a
            TensorDict of tensors, which may be nested.
        tx: The chain.
        compile: Compile the chain with `torch.compile`. That is for a GPU, and for rules that need
            whole leaves. On a CPU, elementwise rules always run as generated code.
        module: The model, where `params` is not one. It supplies the names that patterns match,
            and the buffers that SAM's second pass must not change. With several ranks, a chain
            that sums over the tree or reads the loss needs it, or else `replicas`.
        step_in_backward: Step each parameter soon after its gradient is complete, and free that
            gradient. Call `step()` after each backward pass all the same: it ends the step.
        replicas: A process group whose ranks hold the same weights and get the same gradients, as
            under DDP. They share out the work of the rules that need whole leaves, such as Muon,
            and average the loss for a stage that reads it.
        pipeline: A process group whose ranks hold different parameters. Each sum over the tree,
            such as a global norm, spans them all.

    Examples:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = fo.Optimizer(model, fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(1e-3)))
        >>> model(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> optimizer.param_groups[0]["lr"]
        0.001
    """

    _in_backward: BackwardSteps | None = None
    _torch_keys: ClassVar[frozenset[str] | None] = None  # Those of the torch class it replaces.
    _stands_in: ClassVar[bool] = False  # If so, its arguments are only defaults for the groups.

    def __init__(
        self,
        params: Params,
        tx: GradientTransformation,
        *,
        compile: bool = False,
        module: nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: ProcessGroup | DeviceMesh | None = None,
        pipeline: ProcessGroup | DeviceMesh | None = None,
    ) -> None:
        require_transformation("Optimizer", tx)
        if checked("step_in_backward", step_in_backward, Field(bool)):
            check_chain(tx, pipeline)
        module = module_of(params, module)
        peers = peers_of(replicas, pipeline)
        self._adapter = AdapterState(tx, module, compile, self._torch_keys, peers)
        self._passes = Passes(self._adapter)
        # The base class adds groups one at a time, but patterns must see all of them at once.
        # It is named, because a class that replaces one of torch's also inherits from that.
        torch.optim.Optimizer.__init__(self, [{"params": []}], {})
        groups = with_lists(as_groups(params))
        if not self._stands_in:
            check_decay_is_kept(tx, groups)
        with on_device_of(groups) if peers.are_declared else contextlib.nullcontext():
            if peers.ranks.pipeline is not None:
                self._adapter.elsewhere = held_elsewhere(peers.ranks.pipeline, module, groups)
            add = functools.partial(add_groups, self, self._adapter, groups)
            plan = planned_together(self, peers.ranks, add)
        peers.refuse_private_replicas(plan)
        refuse_climbing(plan.distinct_routes)
        take_over(self, self._adapter)
        if step_in_backward:
            self._in_backward = BackwardSteps(self, self._adapter)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, as several groups if the chain treats them differently.

        Args:
            param_group: `params`, and the hyperparameters that differ from the chain's.
        """
        if self.defaults:
            add_groups(self, self._adapter, [param_group])
            take_over(self, self._adapter)
        if self._in_backward is not None:
            self._in_backward.hook(self)

    def reindex(self, old: Tensor, new: Tensor, rows: Tensor | Sequence[int]) -> None:
        """Put `new` in the place of the parameter `old`, and hand it the state of the old rows.

        A fresh row begins with the state that `init` would give it. Counts such as `step` belong
        to the whole parameter, and go on. State that does not have the parameter's shape, as
        Adafactor's and Shampoo's, raises an error. With sharded parameters, call it on all ranks.

        Args:
            old: One of the optimizer's parameters.
            new: The parameter with the new rows. It may be `old`, if that was resized in place.
            rows: For each row of `new`, the row of `old` whose state it gets, or -1 if it is fresh.

        Examples:
            >>> old = torch.nn.Parameter(torch.zeros(2))
            >>> optimizer = fo.Optimizer([old], fo.sgd(0.1, momentum=0.9))
            >>> old.grad = torch.tensor([1.0, 2.0])
            >>> optimizer.step()
            >>> new = torch.nn.Parameter(torch.zeros(3))
            >>> optimizer.reindex(old, new, [1, 1, -1])
            >>> optimizer.state[new]["momentum_buffer"]
            tensor([2., 2., 0.])
        """
        self._require_rest("reindex()")
        shard_owned_state(self)
        reindex(self, self._adapter, old, new, rows)
        self._passes.end_step()
        self._passes.trials.forget()
        take_over(self, self._adapter)
        if self._in_backward is not None:
            self._in_backward.hook(self)

    def _require_rest(self, what: str) -> None:
        """Raise unless the model holds its training weights, and no step is under way."""
        require_train_mode(self)
        if self._in_backward is not None:
            self._in_backward.require_no_open_step(what)
        if self._passes.running or self._passes.trials.running:
            raise ValueError(f"The model holds trial weights. Call {what} between steps.")

    @overload
    def step(self, closure: None = None, **extras: Any) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss], **extras: Any) -> Loss: ...

    @with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
        """Take one step, and return what the closure's first call returned.

        Args:
            closure: Clears the gradients, runs the forward and backward pass, and may return the
                loss. SAM calls it twice, and a line search as often as it needs, each time with
                the same random draws.
            **extras: `value`, the loss for a stage that reads it, if not the closure's.
                `reuse=True`, to begin from the last search's trial and spare a call, if the loss is
                the same at each step. `per_example_grads`, by name, for DP-SGD. And any keyword
                that a plain-function stage takes.
        """
        if torch.compiler.is_compiling():
            point_to_the_option(self)
        return take_step(self, closure, extras)

    @contextlib.contextmanager
    def first_pass(self) -> Iterator[None]:
        """Around the first forward pass: makes `second_pass` repeat its random draws."""
        self._passes.record_draws(self)
        yield

    def second_pass(
        self, grad_scaler: GradScaler | None = None, **extras: Any
    ) -> contextlib.AbstractContextManager[bool]:
        """Perturb the weights and clear the gradients, for SAM in a loop without a closure.

        Repeat the forward and backward pass inside, then call `step()`. On exit, also by an
        exception, the weights and the module's buffers are restored. The context gives False
        where this step needs no second gradient, and the body may then be skipped.

        Args:
            grad_scaler: The scaler of both backward passes. An overflow in either skips the step.
            **extras: Keywords for plain-function stages before SAM.

        Examples:
            >>> model, x = torch.nn.Linear(2, 1), torch.ones(2)
            >>> optimizer = fo.Optimizer(model, fo.chain(fo.sam(), fo.sgd(0.1)))
            >>> model(x).backward()
            >>> with optimizer.second_pass():
            ...     model(x).backward()
            >>> optimizer.step()
        """
        return self._passes.second(self, extras, Loop(grad_scaler))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients.

        Args:
            set_to_none: False fills them with zeros instead.
        """
        if self._in_backward is not None:
            self._in_backward.require_no_open_step("zero_grad()")
            self._in_backward.forget()
        self._passes.forget()
        if set_to_none and not is_profiled():  # torch's own spends most of its time on a label.
            for param in params_of(self.param_groups):
                param.grad = None
        else:
            super().zero_grad(set_to_none)
        if not set_to_none:
            self._passes.accumulation.note_zeroed(params_of(self.param_groups))

    def metrics(self) -> dict[str, Tensor]:
        """What `fo.metrics` gives. With several groups, each rate is `lr/<name or index>`."""
        return metrics_of(self, self._adapter)

    def functional(self) -> tuple[GradientTransformation, dict[str, Tensor], State]:
        """A pure copy, `(tx, params, state)`, from which to look ahead and to differentiate.

        `tx` has the groups' present values, and `params` is a dict by name. Nothing is shared with
        this optimizer, and a step of the copy gives what its own next step would.

        Examples:
            >>> optimizer = fo.Optimizer(torch.nn.Linear(1, 1, bias=False), fo.sgd(0.1))
            >>> optimizer.param_groups[0]["lr"] = 0.5
            >>> tx, params, state = optimizer.functional()
            >>> tx.update({"weight": torch.ones(1, 1)}, state, params)[0]
            {'weight': tensor([[-0.5000]])}
        """
        self._require_rest("functional()")
        _refuse_pipeline(self._adapter, "A pure copy")
        shard_owned_state(self)
        return pure_copy(self, self._adapter)

    def eval(self) -> None:
        """Put the weights of `fo.eval_params` into the model, if the chain has such."""
        set_mode(self, self._adapter, train=False)

    def train(self) -> None:
        """Undo `eval`, bit for bit."""
        set_mode(self, self._adapter, train=True)

    def state_dict(self) -> dict[str, Any]:
        """torch's layout with a format version. It loads with `weights_only=True`.

        With sharded parameters, call it on all ranks.
        """
        if self._in_backward is not None:
            self._in_backward.require_no_open_step("a checkpoint")
        self._check_may_be_saved()
        shard_owned_state(self)

        def complete(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            return completed(self, self._adapter, checkpoint)

        with self.register_state_dict_post_hook(complete, prepend=True), only_shown_state(self):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load a checkpoint of this chain, or of the torch optimizer that it equals.

        State matches by its key, and by the parameter's name where both sides have names. A
        checkpoint that does not fit raises `ValueError` and changes nothing.

        Args:
            state_dict: What an optimizer's `state_dict()` returned.
            strict: False keeps what matches after a stage or a layer was added, dropped or
                resized, and keeps this optimizer's hyperparameters.

        Returns:
            The names of what was left out.
        """
        load = Load(self, self._adapter, strict)
        try:
            with (
                self.register_load_state_dict_pre_hook(load.take_out),
                self.register_load_state_dict_post_hook(load.put_in, prepend=True),
            ):
                super().load_state_dict(state_dict)
            self._passes.forget()
            self._passes.trials.forget()
            if self._in_backward is not None:
                self._in_backward.forget()
            load.is_over = True
        except BaseException:
            load.undo()
            raise
        return load.report()

    def _check_may_be_saved(self) -> None:
        if self.state:
            check_may_be_saved(self._adapter.gates, self._adapter.tree_scalars(self))

    def _refuses_scalers(self) -> bool:
        """Whether a `GradScaler` that called `step` now would make it use scaled gradients."""
        return self._in_backward is not None or self._passes.awaits_closure(self)

    def __getstate__(self) -> dict[str, Any]:
        adapter = self._adapter
        _refuse_pipeline(adapter, "A pickle or a copy")
        self._check_may_be_saved()
        attributes = super().__getstate__()
        attributes[_ARGUMENTS] = adapter.tx, adapter.module, adapter.compiled
        attributes[_UNLISTED] = (
            adapter.unlisted.tree_for(self.state),
            adapter.unlisted.records(self.param_groups, self.state),
        )
        if self._in_backward is not None:
            attributes[_IN_BACKWARD] = True
        if adapter.multiples.followed:
            adapter.multiples.update()
            attributes[_HAS_MULTIPLES] = True
        return attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The base class's `load_state_dict` calls this too, with only the state and the groups."""
        attributes = optimizer_attributes(state)
        if _ARGUMENTS in attributes:
            attributes["_adapter"] = self._unpickled_adapter(attributes)
            attributes["_passes"] = Passes(attributes["_adapter"])
        in_backward = attributes.pop(_IN_BACKWARD, False)
        torch.optim.Optimizer.__setstate__(self, attributes)
        if in_backward:
            self._in_backward = BackwardSteps(self, self._adapter)

    def _unpickled_adapter(self, attributes: dict[str, Any]) -> AdapterState:
        """Take our own keys out of a pickle's attributes."""
        tx, module, compiled = attributes.pop(_ARGUMENTS)
        tree_scalars, records = attributes.pop(_UNLISTED)
        groups = attributes["param_groups"]
        entries = attributes["state"]
        adapter = AdapterState(tx, module, compiled, self._torch_keys, Peers())
        adapter.originals.add(groups)
        if attributes.pop(_HAS_MULTIPLES, False):
            adapter.multiples.add(UngroupedPlan(tx, groups, adapter.model_facts()), groups, first=0)
        adapter.unlisted.tree.update(tree_scalars)
        for key, entry in entries.items():
            if isinstance(key, Tensor):
                entries[key] = adapter.unlisted.new_entry(entry, {})
        adapter.unlisted.store(groups, entries, records)
        return adapter


def _refuse_pipeline(adapter: AdapterState, what: str) -> None:
    if adapter.peers.ranks.pipeline is not None:
        raise ValueError(
            f"{what} of this optimizer cannot hold the group of pipeline=, so its sums would be "
            "this rank's alone. Use state_dict()."
        )
