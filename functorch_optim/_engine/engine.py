"""One chain over one tree, stepped in place. `make_step` and the adapter both drive this."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from .._core.plan import Plan
from .._core.program import Outcome, run
from .._core.torch_private import copy_all
from .._core.trees import check_tensor
from .backup import Backup
from .blocks import Grads, Pack
from .compiling import compiled_kernel
from .hypers import HyperTable
from .kernel import Finish, eager_kernel
from .layout import fits_one_graph, make_layout
from .one_graph import GateSums, OneGraph
from .sharding import local
from .storage import Storage, param_form
from .sweep import FusedSweep


class Engine:
    """Call its methods with gradients disabled, after `storage.bind`."""

    def __init__(self, plan: Plan, compiled: bool, rate_metrics: bool) -> None:
        self.plan, self._compiled = plan, compiled
        self.form = param_form(plan.leaves.tensors)
        parts = [local(param).detach() for param in plan.leaves.tensors]
        self._layout = make_layout(plan, parts, compiled)
        self._rates = plan.rate_metrics if rate_metrics else {}
        self.hypers = HyperTable(plan)
        self.storage = Storage(self._layout, [*plan.tree_scalars, *self._rates])
        blocks = self._layout.blocks
        self._packs = [block for block in blocks if isinstance(block, Pack)]
        self._singles = [block.leaves[0] for block in blocks if not isinstance(block, Pack)]
        self._device_types = {block.kind.device.type for block in blocks}
        self._one_graph = compiled and fits_one_graph(plan, blocks, parts)
        self._graphs: dict[Hashable, OneGraph] = {}
        self._all_present = [not frozen for frozen in plan.site.frozen]
        self._presence: tuple[list[bool], Tensor] | None = None
        self._backup, self._backup_binding = Backup(), 0
        self._gate_sums: GateSums = {}
        self.applied: Tensor | None = None  # each hyperparameter slot's value at the last pass

    def step(
        self,
        grads: Sequence[Tensor | None],
        plain_states: Mapping[str, Any],
        extras: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Update parameters and state, and return the new states of plain-function stages."""
        carried, self._gate_sums = self._gate_sums, {}
        return self._pass("step", grads, plain_states, extras, carried)[1]

    def wants_second_gradient(self) -> bool:
        ascent = self.plan.ascent
        if ascent is None:
            return False
        period = ascent.formula._period()
        return period == 1 or int(self.storage.scalars[ascent.clock]) % period == 0

    @contextlib.contextmanager
    def perturbed(
        self,
        grads: Sequence[Tensor | None],
        plain_states: Mapping[str, Any],
        extras: Mapping[str, Any],
    ) -> Iterator[None]:
        """Hold the parameters at SAM's perturbed values, then restore them from a copy."""
        if self._backup_binding != self.storage.bindings:
            self._backup, self._backup_binding = Backup(), self.storage.bindings
        backup = self._backup
        try:
            with torch.no_grad():
                gate_sums = self._pass("perturb", grads, plain_states, extras, {})[0]
            del grads  # so that the second backward pass can have their memory
            torch.clear_autocast_cache()  # it has old weights
            yield
            self._gate_sums = gate_sums
        finally:
            with torch.no_grad():
                if backup.restore():
                    for pack in self._packs:
                        pack.store_params(None)
            torch.clear_autocast_cache()

    def _pass(
        self,
        finish: Finish,
        grads: Sequence[Tensor | None],
        plain_states: Mapping[str, Any],
        extras: Mapping[str, Any],
        carried: GateSums,
    ) -> tuple[GateSums, dict[str, Any]]:
        present = [grad is not None for grad in grads]
        complete = present == self._all_present
        grads = self._load(grads, complete)
        values = self.applied = self.hypers.values(self.storage.scalars)
        # A compiled kernel always selects on this, so a missing gradient compiles nothing new.
        flags = None if complete and not self._compiled else self._flags(present)
        states: Any = {}
        late_backup = self._back_up(grads) if finish == "perturb" else None
        with self._without_autocast():
            if self._one_graph:
                outcome = self._in_one_graph(finish, grads, values, flags, carried)
            else:
                kernel = compiled_kernel if self._compiled else eager_kernel
                sweep = FusedSweep(self._layout, kernel, grads, plain_states, extras, late_backup)
                outcome = self._advance(finish, sweep, values, flags, carried)
                states = optree.tree_map(_owned, sweep.plain_states) if plain_states else {}  # type: ignore[arg-type]
        for pack in self._packs:
            pack.store_params(None if complete or self.plan.fills_gaps else present)
        # Not in the graph: torch 2.13 drops a compiled write to a 0-d float64 input.
        changed = outcome.scalars
        copy_all([self.storage.scalars[key] for key in changed], list(changed.values()))
        return outcome.gate_sums, states

    def _back_up(self, grads: Grads) -> Backup | None:
        """Save the weights, or return the backup for the sweep to finish.

        A CPU saves each large piece just before it is perturbed, which then finds it in the cache.
        """
        assert self.plan.ascent is not None
        late = self._device_types == {"cpu"} and not self._one_graph
        perturbed = self.plan.ascent.members
        now = [
            b
            for b in self._layout.blocks
            if isinstance(b, Pack) or (perturbed[b.leaves[0]] and not late)
        ]
        self._backup.save([piece.param for block in now for piece in block.pieces(grads)])
        return self._backup if late else None

    def _load(self, given: Sequence[Tensor | None], complete: bool) -> list[Tensor | None]:
        """Fill the packs, and return the gradients as the kernels need them."""
        plan, parts = self.plan, self.storage.parts
        grads = list(given)
        if self.storage.sharded:
            grads = [
                g if g is None else local(g, w)
                for g, w in zip(grads, plan.leaves.tensors, strict=True)
            ]
        for i in self._singles:
            grad = grads[i]
            if grad is None:
                if self._one_graph or plan.fills_gaps:
                    grads[i] = torch.zeros_like(parts[i])
                continue
            check_tensor(plan.leaves.names[i], grad, "grads")
            if grad.data_ptr() == parts[i].data_ptr():
                grads[i] = grad.clone()
            elif grad.requires_grad:
                grads[i] = grad.detach()
        if plan.fills_gaps and not complete and plan.plain:
            grads = [
                torch.zeros_like(w) if g is None else g for g, w in zip(grads, parts, strict=True)
            ]
        try:
            for pack in self._packs:
                pack.load(grads, complete)
                pack.load_params()
        except RuntimeError:
            # Checking a thousand small gradients costs more than copying them, so it waits.
            for name, grad in zip(plan.leaves.names, grads, strict=True):
                if grad is not None:
                    check_tensor(name, grad, "grads")
            raise
        return grads

    def _flags(self, present: list[bool]) -> Tensor:
        if self._presence is None or self._presence[0] != present:
            on_host = torch.tensor(present, dtype=torch.bool, device="cpu")
            self._presence = present, on_host.to(self.plan.device, non_blocking=True)
        return self._presence[1]

    def _without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        for device_type in self._device_types:
            if is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        return stack

    def _advance(
        self,
        finish: Finish,
        sweep: FusedSweep,
        values: Tensor,
        flags: Tensor | None,
        carried: GateSums,
    ) -> Outcome:
        plan, scalars = self.plan, self.storage.scalars
        stages = plan.main_pass if finish == "step" else plan.first_pass
        hypers = self.hypers.by_stage(values)
        outcome = run(plan, stages, hypers, scalars, flags, sweep, carried, self._rates)
        sweep.finish(finish)
        return Outcome(outcome.scalars, {}) if finish == "step" else Outcome({}, outcome.gate_sums)

    def _in_one_graph(
        self, finish: Finish, grads: Sequence[Any], values: Tensor, flags: Any, carried: GateSums
    ) -> Outcome:
        key = finish, bool(carried)
        if key not in self._graphs:
            self._graphs[key] = OneGraph(self._whole_pass, finish)
        singles = {i: grads[i] for i in self._singles}
        return self._graphs[key](self.storage.bindings, values, flags, singles, carried)

    def _whole_pass(
        self, finish: Finish, values: Tensor, flags: Tensor, grads: Grads, carried: GateSums
    ) -> Outcome:
        sweep = FusedSweep(self._layout, eager_kernel, grads, {}, {})
        return self._advance(finish, sweep, values, flags, carried)


def _owned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
