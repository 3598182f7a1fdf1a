"""CUDA graphs, on a stand-in: a step's operations are recorded, and repeated on the same memory."""

import contextlib
import gc
import sys

import optree
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import functorch_optim as fo
from functorch_optim._compat import devices
from functorch_optim._engine import blocks

from ..catalogue import covering, decomposes, runnable
from ..support import Operations, Run, batch, close, headline, loss_of, network, random_params, wavy

PARAMS = random_params({"0.weight": (5, 3), "0.bias": (5,)})
GRADS = wavy(PARAMS, 0)


def _tensors(tree):
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    """Unlike a real capture, recording also takes the step."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            if not func.is_view:
                fresh = _tensors(func(*args, **kwargs))
                for home, tensor in zip(_tensors(recorded), fresh, strict=True):
                    home.copy_(tensor)

    def memory_from_before(self):
        """Weak references to all that it reads and did not make. The graph cannot be used again."""
        made, read = set(), []
        for _, args, kwargs, result in self.calls:
            held = [StorageWeakRef(x.untyped_storage()) for x in _tensors((args, kwargs))]
            read += [each for each in held if each.cdata not in made]
            made |= {StorageWeakRef(x.untyped_storage()).cdata for x in _tensors(result)}
        self.calls.clear()
        return read


@pytest.fixture
def capturing(monkeypatch):
    """A context in which the package takes the CPU for a GPU that is being captured."""
    monkeypatch.setattr(blocks, "is_cpu", lambda device: False)
    active, real = [], devices.is_capturing
    for name, module in list(sys.modules.items()):
        if name.startswith("functorch_optim.") and vars(module).get("is_capturing") is real:
            monkeypatch.setattr(module, "is_capturing", lambda device: bool(active))

    @contextlib.contextmanager
    def capture():
        active.append(True)
        try:
            with Graph() as graph:
                yield graph
        finally:
            active.clear()

    # Here all tensors are on the CPU, and only the numbers from Python are uploads.
    monkeypatch.setattr("functorch_optim._rule.numerics.uploaded", lambda x, *form: x.to(*form))
    return capture


def _step(run, times=1, grads=GRADS):
    return run.step(lambda w, t: grads, times)


def _summing(first=torch.zeros_like):
    def update(updates, state, params):
        total = optree.tree_map(lambda old, new: old + new, state, updates)
        return total, total

    return fo.GradientTransformation(lambda params: optree.tree_map(first, params), update)


@pytest.mark.parametrize("name", [*covering(), "plain functions"])
@pytest.mark.sampled(4)
def test_replays_are_further_steps(name, capturing):
    tx = fo.chain(_summing(), fo.sgd(0.1)) if name == "plain functions" else runnable(name)
    for form in ("step", "adapter"):
        run = _step(Run(form, tx, PARAMS), 2)
        if name != "plain functions" and decomposes(name):
            with pytest.raises(RuntimeError, match="branches on"), capturing():
                _step(run)
            continue
        with capturing() as graph:
            _step(run)
        for _ in range(4):
            graph.replay()
        close(run.params, _step(Run("pure", tx, PARAMS), 7).params)


def test_what_a_graph_reads_outlives_steps_outside_it(capturing):
    partial = {**GRADS, "0.bias": None}
    run = _step(
        Run("adapter", fo.chain(fo.clip_by_global_norm(1.0), fo.nadam()), PARAMS), 2, partial
    )
    with capturing() as graph:
        _step(run, grads=partial)
    read = graph.memory_from_before()
    for lr in (0.5, torch.tensor(0.25)):
        run.optimizer.param_groups[0]["lr"] = lr
        _step(run, grads={**GRADS, "0.weight": None})
    gc.collect()
    assert read and not any(memory.expired() for memory in read)


def test_sams_first_gradients_stay_allocated_and_no_value_is_read(capturing):
    model, data = network(), batch()
    optimizer = fo.Optimizer(model, headline())

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, data).backward()

    for _ in range(2):
        optimizer.step(closure)
    first = [StorageWeakRef(param.grad.untyped_storage()) for param in model.parameters()]
    with capturing() as graph:
        optimizer.step(closure)
    assert not any("_local_scalar_dense" in str(call[0]) for call in graph.calls)
    graph.calls.clear()
    gc.collect()
    assert not any(memory.expired() for memory in first)


def test_sam_tells_cleared_gradients_from_accumulated_ones_by_their_writes():
    model, data = network(), batch()
    optimizer = fo.Optimizer(model, headline())
    optimizer.step(lambda: loss_of(model, data).backward())
    optimizer.zero_grad(set_to_none=False)
    with Operations() as seen:
        optimizer.step(lambda: loss_of(model, data).backward())
        with (
            pytest.raises(ValueError, match="added to gradients from before"),
            Operations() as later,
        ):
            optimizer.step(lambda: loss_of(model, data).backward())
    assert seen.names.count("_local_scalar_dense") == later.names.count("_local_scalar_dense") > 0


@fo.traceable
class branching(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return (grad if grad.sum() > 0 else -grad), {}


_COUNTING = fo.GradientTransformation(lambda params: 0, lambda u, count, params: (u, count + 1))


@pytest.mark.parametrize(
    ("tx", "warm_up", "cause"),
    [
        (fo.adam(), 0, "create or move the optimizer's state"),
        (fo.chain(fo.sam(every=2), fo.adam()), 2, "decides at each step"),
        (fo.chain(_COUNTING, fo.adam()), 2, "holds 2, which a replay cannot advance"),
        (fo.chain(branching(), fo.adam()), 2, "branching reads a tensor's values"),
        (fo.adam(fo.traceable(lambda count: 1 / (1 + int(count)))), 2, "its count as a Python"),
        (fo.adam(lambda count: 0.1 / (1 + count)), 2, "@fo.traceable"),
    ],
)
def test_a_step_that_replays_could_not_repeat_says_so(tx, warm_up, cause, capturing):
    run = _step(Run("step", tx, PARAMS), warm_up)
    with pytest.raises(RuntimeError, match=f"cannot be captured.*{cause}"), capturing():
        _step(run)


def test_a_number_that_changed_since_the_warm_up_is_refused(capturing):
    run = _step(Run("adapter", fo.adam(), PARAMS), 2)
    run.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="copy a value from the CPU"), capturing():
        _step(run)


def test_a_gpus_scheduled_rate_is_a_tensor_of_its_own_at_each_step_and_in_each_checkpoint():
    model = torch.nn.Linear(2, 2, device="meta")
    optimizer, rates = fo.Optimizer(model, fo.adamw(fo.linear_schedule(0.1, 0.0, 9))), []
    for _ in range(2):
        model(torch.ones(2, device="meta")).sum().backward()
        optimizer.step()
        rates += [optimizer.param_groups[0]["lr"], optimizer.state_dict()["param_groups"][0]["lr"]]
    assert len(set(map(id, rates))) == 4
