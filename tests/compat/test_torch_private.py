"""Pins each private name of torch that the package uses, and keeps them all in one file."""

import dataclasses
import importlib
import pathlib
import re
import weakref

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_FLATTENED, FSDP_WRAPPED_MODULE

import functorch_optim
from functorch_optim._compat import torch_private as private
from functorch_optim._engine.compiler import OPTIONS

from ..support import same

torch_optimizer = importlib.import_module("torch.optim.optimizer")


def test_no_other_file_uses_one():
    files = pathlib.Path(functorch_optim.__file__).parent.rglob("*.py")
    private_name = r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]"
    users = {file.name for file in files if re.search(private_name, file.read_text())}
    assert users == {"torch_private.py"}


def test_copy_all_casts_follows_strides_and_bumps_versions():
    targets, sources = [torch.zeros(2, 3), torch.zeros(())], [torch.randn(3, 2).T, torch.tensor(2)]
    before = private.version(targets[0])
    private.copy_all(targets, sources)
    private.copy_all([], [])
    same(targets, [source.float() for source in sources])
    assert private.version(targets[0]) > before


def test_a_modules_own_buffers_and_parameters():
    norm = torch.nn.BatchNorm1d(2)
    norm.child = torch.nn.BatchNorm1d(3)
    same(dict(private.buffers_of(norm)), dict(norm.named_buffers(recurse=False)))
    same(dict(private.parameters_of(norm)), dict(norm.named_parameters(recurse=False)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Inductor goes without some")
def test_the_compilers_options_exist():
    assert OPTIONS.keys() <= set(private.inductor_options())


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("scope", ["own", "global"])
def test_a_step_hook_of_any_kind_runs_once_a_step(when, scope):
    optimizer, calls = functorch_optim.optim.SGD([torch.ones(1)]), []
    register = getattr(optimizer, f"register_step_{when}_hook")
    if scope == "global":
        register = getattr(torch_optimizer, f"register_optimizer_step_{when}_hook")
    optimizer.step()
    with register(lambda *arguments: calls.append(arguments)):
        optimizer.step(None)
    optimizer.step()
    assert calls == [(optimizer, (optimizer, None), {})]


def test_a_profiler_sees_the_step_and_zero_grad_under_torchs_names():
    optimizer = functorch_optim.optim.SGD([torch.ones(1)])
    assert not private.is_profiled()
    with torch.profiler.profile(acc_events=True) as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = [event.name for event in profile.events() if event.name.startswith("Optimizer.")]
    assert names == ["Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"]


def test_foreach_operators_and_norms():
    tensors, two = [torch.tensor([3.0, 4.0])], torch.tensor(2.0)
    same(private.foreach_operator("add", "Tensor", False)(tensors, two), [torch.tensor([5.0, 6.0])])
    assert private.foreach_operator("mul", "Tensor", True)(tensors, two) is tensors
    same(list(private.norms_of([tensors[0].bfloat16()], torch.float32)), [torch.tensor(10.0)])


def test_a_fused_step_writes_the_weights_and_passes_over_meta_tensors():
    options = {"weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0, "lr": torch.tensor(0.5)}
    options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    for device in ("meta", "cpu"):
        weights, grad = torch.ones(2, 3, device=device).unbind()
        private.fused_step("sgd", [weights], [grad], [], **options)
    same(weights, torch.full((3,), 0.5))


def test_writes_to_an_operand():
    operators = torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor
    assert list(map(private.writes_to_an_operand, operators)) == [True, False]


def test_forward_levels():
    seen, x = [], torch.ones(1)

    def noted(x):
        return seen.append(private.forward_levels()) or x.sum()

    def forward(f):
        return lambda x: torch.func.jvp(f, (x,), (x,))[1]

    for f in (noted, torch.func.grad(noted), forward(noted), forward(forward(noted))):
        f(x)
    with torch.autograd.forward_ad.dual_level():
        noted(x)
    assert seen == [0, 0, 1, 2, 1]


def test_inside_func_transform():
    seen = []
    for transform in (lambda f: f, torch.func.grad, torch.func.vmap):
        transform(lambda x: seen.append(private.inside_func_transform()) or x.sum())(torch.ones(1))
    assert seen == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("from_the_cache", [False, True])
def test_inductor_compiles_for_symbolic_sizes_and_says_which_it_serves(from_the_cache):
    from torch._dynamo.utils import counters
    from torch.fx.experimental.proxy_tensor import make_fx

    for _ in range(1 + from_the_cache):
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        x, y = private.symbolic_inputs([torch.ones(5000)] * 2, [1, 1])
        inputs = x.shape[0], y.shape[0], x, y
        graph = make_fx(lambda *a: [a[2].add_(a[3]).sum()], tracing_mode="symbolic")(*inputs)
        function, accepts = private.inductor(graph, inputs, {"of_a_later_torch": 1})
    assert not from_the_cache or counters["aot_autograd"]["autograd_cache_hit"] > hits
    # A sum over few values is another kernel, which only Inductor knows.
    assert list(map(accepts, [[9000, 9000], [9000, 8000], [9, 9]])) == [True, False, False]
    target = torch.ones(9000)
    same([*function(9000, 9000, target, target * 2), target[0]], list(torch.tensor([27e3, 3])))


def test_inside_vmap_and_in_forward_mode():
    seen = []
    x = torch.ones(1)

    def noted(x):
        seen.append((private.inside_vmap(), private.in_forward_mode()))
        return x.sum()

    torch.func.grad(noted)(x)
    torch.func.vmap(torch.func.grad(noted))(x)
    torch.func.jvp(noted, (x,), (x,))
    assert seen == [(False, False), (True, False), (False, True)]


def test_the_wrappers_names():
    wrapped = [wrap(torch.nn.Linear(1, 1)) for wrap in (torch.compile, checkpoint_wrapper)]
    children = [next(module.named_children())[0] for module in wrapped]
    assert (*children, FSDP_WRAPPED_MODULE) == private.WRAPPER_SEGMENTS
    param = torch.nn.Parameter(torch.ones(1))
    assert not private.is_fsdp1_piece(param)
    setattr(param, FSDP_FLATTENED, True)
    assert private.is_fsdp1_piece(param)


def test_an_efficient_zero_is_what_autograd_gives_for_a_flat_function():
    zero = torch.func.grad(lambda w: w.sgn().sum())(torch.ones(3))
    assert private.is_efficient_zero(zero)
    assert not private.is_efficient_zero(torch.zeros(3))


def test_a_container_that_torch_knows_opens_and_closes():
    @dataclasses.dataclass
    class Layer:
        weight: torch.Tensor
        bias: torch.Tensor

    assert not private.is_registered_container(Layer(1, 2))
    torch.export.register_dataclass(Layer)
    assert private.is_registered_container(Layer(1, 2))
    keys, children, context = private.open_container(Layer(1, 2))
    assert (keys, children) == (["weight", "bias"], [1, 2])
    assert private.close_container(Layer, [3, 4], context) == Layer(3, 4)
    assert [private.open_container(c)[0] for c in ({"a": 1}, [5, 6])] == [["a"], [0, 1]]


def test_a_dispatch_mode_sees_operations_with_their_tags():
    seen = []

    class Watch(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(set(func.tags))
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Watch():
        x.sin(), torch.randn_like(x), x.item()
    tags = torch.Tag.pointwise, torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output
    assert [tag in found for tag, found in zip(tags, seen, strict=True)] == [True] * 3


def test_a_non_owning_aliass_memory_is_shared_but_not_kept_alive():
    owner = torch.zeros(3, 4)
    alias, memory = private.non_owning(owner[1:].T), weakref.ref(owner.untyped_storage())
    alias[0] = 1
    assert owner.nonzero().tolist() == [[1, 0], [2, 0]]
    assert memory() is not None
    owner.data = torch.zeros(1)
    assert memory() is None


def test_a_form_check_is_false_of_any_other_form():
    square = torch.ones(2, 2)
    check = private.form_check([square])
    assert check(square.clone())
    others = [square.T, square[:1], square.view(4), square.view(torch.int32), square.to("meta")]
    assert not any(map(check, others))


def test_is_traced():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = []
    for tracer in (lambda f: f, torch.func.vmap, make_fx):
        tracer(lambda x: seen.append(private.is_traced()) or x.sum())(torch.ones(1))
    assert seen == [False, True, True]


def test_outside_transforms_no_transform_or_tracer_sees_a_trial():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = []

    def function(x):
        with private.outside_transforms():
            seen.append((private.is_traced(), float(torch.ones(2).sum())))
        return x.sin()

    same(torch.func.vmap(function)(torch.zeros(1)), torch.zeros(1))
    assert "ones" not in make_fx(function)(torch.zeros(1)).code
    assert seen == [(False, 2.0)] * 2


def test_a_callback_runs_after_the_last_gradient():
    first, last, seen = *(torch.ones(1, requires_grad=True) for _ in range(2)), []
    first.register_post_accumulate_grad_hook(
        lambda _: seen.append(last.grad) or private.after_backward(lambda: seen.append(last.grad))
    )
    (last.clone() * 2 * first).backward()
    assert seen == [None, 2]


def test_a_scaler_announces_itself_only_during_its_step():
    weight, scaler, seen = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu"), []

    class Watching(private.WatchingScalers, torch.optim.SGD):
        def _refuses_scalers(self):
            return True

    optimizer = Watching([weight])
    optimizer.step = lambda: seen.append({"found_inf", "grad_scale"} <= vars(optimizer).keys())
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    optimizer.step()
    assert seen == [True, False]


def test_plain_autograd_records_beneath_transforms_inside_no_grad():
    anchor = torch.ones((), requires_grad=True)
    recorded = []

    def member(x):
        with private.recorded_beneath_transforms():
            recorded.append(torch.func.debug_unwrap(x * anchor))
        assert not torch.func.debug_unwrap(x * anchor).requires_grad
        return x * x

    with torch.no_grad():
        same(torch.func.vmap(torch.func.grad(member))(torch.arange(3.0)), 2 * torch.arange(3.0))
    assert torch.autograd.grad(recorded[0].sum(), anchor)[0] == 3


def test_no_tangents_are_computed_inside_a_function():
    seen = []

    class Watching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.computes_tangents())
            return x.clone()

    seen.append(private.computes_tangents())
    with torch.autograd.forward_ad.dual_level():
        seen.append(private.computes_tangents())
        Watching.apply(torch.ones(()))
    assert seen == [False, True, False]


def test_written_operands():
    aten = torch.ops.aten
    assert private.written_operands(aten.add.Tensor, "ab", {}) == []
    assert private.written_operands(aten.add_.Tensor, "ab", {}) == ["a"]
    assert private.written_operands(aten.add.out, "ab", {"out": "c"}) == ["c"]
    for is_training, written in [(True, ["m", "v"]), (False, [])]:
        arguments = [*"xwbmv", is_training]
        assert private.written_operands(aten.native_batch_norm.default, arguments, {}) == written
