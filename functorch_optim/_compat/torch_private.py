"""Every use of a private torch name. `tests/compat/test_torch_private.py` pins each one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

WRAPPER_SEGMENTS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
Class = TypeVar("Class", bound=type)
Method = TypeVar("Method", bound=Callable[..., Any])


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one call, and on a GPU in few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def buffers_of(module: torch.nn.Module) -> Mapping[str, Tensor | None]:
    """The module's buffers without its children's, at a tenth of the cost of `named_buffers`."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> Mapping[str, Tensor | None]:
    """The same for `named_parameters`."""
    return module._parameters


def inside_func_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kin is running."""
    return bool(torch._C._are_functorch_transforms_active())


def inside_vmap() -> bool:
    """Whether `torch.func.vmap` is among the running transforms."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key() == torch._C._functorch.TransformType.Vmap for each in stack)


def in_forward_mode() -> bool:
    """Whether any tensor can have a tangent."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def forward_levels() -> int:
    """How many forward-mode derivatives are being taken, by `torch.func.jvp` or `dual_level`."""
    if not in_forward_mode():
        return 0
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return max(1, [each.key() for each in stack].count(torch._C._functorch.TransformType.Jvp))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend `torch.func`'s transforms and any tracer, for work that is not theirs."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with temporarily_clear_interpreter_stack(), _python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def recorded_beneath_transforms() -> Iterator[None]:
    """Have plain autograd record what the running transforms do, even inside a `no_grad`.

    Each `torch.func.grad` hands the grad mode of its caller to the levels beneath it. So each is
    replaced by one of the same level, which has been entered with gradients enabled.
    """
    from torch._functorch.eager_transforms import grad_increment_nesting
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    functorch = torch._C._functorch
    kinds = [each.key() for each in functorch.get_interpreter_stack() or ()]
    with contextlib.ExitStack() as contexts:
        innermost_first = contexts.enter_context(temporarily_clear_interpreter_stack())
        contexts.enter_context(torch.enable_grad())
        for kind, layer in zip(kinds, reversed(innermost_first), strict=True):
            if kind == functorch.TransformType.Grad:
                contexts.enter_context(grad_increment_nesting())
            else:
                functorch.push_dynamic_layer_stack(layer)
                contexts.callback(functorch.pop_dynamic_layer_stack)
        yield


def computes_tangents() -> bool:
    """Whether forward mode is on. It is off inside the methods of an `autograd.Function`."""
    return in_forward_mode() and bool(torch._C._is_fwd_grad_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have the function called when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class WatchingScalers:
    """An optimizer that learns whether `GradScaler.step` is calling it, where that matters."""

    def _refuses_scalers(self) -> bool:
        raise NotImplementedError

    # If this is true, a scaler leaves the unscaling to `step`, and sets two attributes.
    _step_supports_amp_scaling: Any = property(lambda self: self._refuses_scalers())


def forget_scaler(optimizer: Any) -> bool:
    """Whether a scaler has set those two. Raise if so, because it expects to find them again."""
    if "found_inf" not in vars(optimizer):
        return False
    del optimizer.found_inf, optimizer.grad_scale
    return True


def is_profiled() -> bool:
    """Whether a profiler is recording, or Dynamo is tracing code that may run under one."""
    return torch.compiler.is_compiling() or torch._C._autograd._profiler_enabled()


def with_step_hooks(step: Method) -> Method:
    """Put torch's wrapper around an optimizer's `step`, but only for calls that have a use for it.

    That wrapper runs the hooks and names the step for a profiler. The naming alone takes a sixth
    of a small step.
    """
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def chosen(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        has_hooks = own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        return (wrapped if has_hooks or is_profiled() else step)(self, *args, **kwargs)

    vars(chosen)["hooked"] = True  # Otherwise torch wraps it once more.
    return cast(Method, chosen)


def foreach_operator(name: str, overload: str, in_place: bool) -> Callable[..., Any]:
    """The operator `name` over lists. In place too, it returns the list of results.

    The overload is named because torch's own choice would read a 0-d tensor back as a number.
    """
    operator = getattr(getattr(torch.ops.aten, f"_foreach_{name}{'_' * in_place}"), overload)

    def overwrite(tensors: list[Tensor], *others: Any) -> list[Tensor]:
        operator(tensors, *others)
        return tensors

    return overwrite if in_place else operator


def norms_of(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's Euclidean norm, computed in `dtype`."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def fused_step(kernel: str, params: list[Tensor], *lists: list[Tensor], **options: Any) -> None:
    """Call the kernel behind one of torch's optimizers with `fused=True`."""
    try:
        getattr(torch, f"_fused_{kernel}_")(params, *lists, **options)
    except NotImplementedError:
        if not params[0].is_meta:  # A meta tensor has no values to update.
            raise


def writes_to_an_operand(operator: Any) -> bool:
    """Whether the target of a graph's node is an operator that works in place."""
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def written_operands(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call of an operator overwrites."""
    if operator is torch.ops.aten.native_batch_norm.default:  # Its schema keeps quiet about these.
        return list(args[3:5]) if args[5] else []
    if not writes_to_an_operand(operator):
        return []
    written = []
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(args[place] if place < len(args) else kwargs.get(argument.name))
    return written


def symbolic_inputs(examples: Sequence[Tensor], dynamic_axes: Sequence[int]) -> list[Tensor]:
    """Fake tensors like the examples, in which so many leading axes of each have symbolic sizes.

    No two of them share memory.
    """
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode, fakes = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), []
    for x, count in zip(examples, dynamic_axes, strict=True):
        axes = [DimDynamic.DYNAMIC if axis < count else DimDynamic.STATIC for axis in range(x.ndim)]
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        fake = mode.from_tensor(meta, symbolic_context=StatelessSymbolicContext(axes))
        with mode:
            fakes.append(fake.new_empty_strided(fake.shape, fake.stride(), device=x.device))
    return fakes


def inductor_options() -> list[str]:
    """The names of the options that this torch's compiler has."""
    return torch._inductor.list_options()


def inductor(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Callable[..., Any], Callable[[Sequence[int]], bool]]:
    """Compile a graph whose inputs are the symbolic sizes, and then the `symbolic_inputs`.

    Also return a test of whether the code is valid for given sizes. Inductor's caches keep that
    test only for the sizes that are inputs. Options that this torch lacks are left out.
    """
    mode = inputs[-1].fake_mode
    known = {key: options[key] for key in options.keys() & inductor_options()}
    vars(graph).pop("shape_env", None)  # The cache of AOTAutograd could not hash the graph.
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        compiled: Any = torch._inductor.compile(graph, list(inputs), known)
    sizes = [size for size in inputs if not isinstance(size, Tensor)]
    guards = mode.shape_env.produce_guards_expression(sizes) or "True"
    return compiled, functools.partial(mode.shape_env.evaluate_guards_expression, guards)


def nonstrict_trace(function: Method) -> Method:
    """Have Dynamo put a call of the function into its graph, without reading or guarding it."""
    from torch._dynamo import nonstrict_trace

    return cast(Method, nonstrict_trace(function))


def has_met_a_wrapper(error: Exception) -> bool:
    """Whether Dynamo has failed on a tensor of a transform that `outside_transforms` has left."""
    from torch._dynamo.exc import InternalTorchDynamoError

    return isinstance(error, InternalTorchDynamoError) and "dynamicLayerStack" in str(error)


def register_constant(cls: Class) -> Class:
    """Let such a function take the class's instances, which Dynamo then guards by equality."""
    _pytree.register_constant(cls)
    return cls


def version(tensor: Tensor) -> int:
    """A number that every in-place write raises."""
    return int(tensor._version)


def is_traced() -> bool:
    """Whether some transform or tracer is running, so that Python must not branch on a value."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def non_owning(tensor: Tensor) -> Tensor:
    """An alias that does not keep the memory alive, and must not be read once that is freed.

    Where a pointer may not be an address, it is an ordinary alias.
    """
    plain = type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_neg()
    if not (plain and tensor.data_ptr()):
        return tensor
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def form_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that is true only of tensors with these shapes, strides, dtypes and devices.

    It may be false of them too, as under autocast. It keeps none of them alive.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],  # type: ignore[misc]
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],  # type: ignore[misc]
    )
    return guards.check


def is_fsdp1_piece(param: Tensor) -> bool:
    """Whether FSDP1 has flattened this parameter."""
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


def is_efficient_zero(tensor: Tensor) -> bool:
    """Whether this is one of autograd's zero tensors, which have a shape but no memory."""
    return bool(tensor._is_zerotensor())


def is_registered_container(value: Any) -> bool:
    """Whether `torch.func` looks inside this value, as it does inside a registered dataclass."""
    return type(value) in _pytree.SUPPORTED_NODES


def open_container(value: Any) -> tuple[list[Any], list[Any], Any]:
    """A registered container's keys, its children, and what `close_container` needs of it."""
    node = _pytree.SUPPORTED_NODES[type(value)]
    children, context = node.flatten_fn(value)
    if node.flatten_with_keys_fn is None:
        return list(range(len(children))), list(children), context
    return [_key(entry) for entry, _ in node.flatten_with_keys_fn(value)[0]], children, context


def _key(entry: Any) -> Any:
    if isinstance(entry, _pytree.GetAttrKey):
        return entry.name
    if isinstance(entry, _pytree.MappingKey):
        return entry.key
    return entry.idx if isinstance(entry, _pytree.SequenceKey) else entry


def close_container(kind: type, children: list[Any], context: Any) -> Any:
    """The container that `open_container` took apart, with other children."""
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)
