"""One of the two ranks of `test_distributed.py`. It saves each scenario's result or traceback."""

import functools
import gc
import itertools
import types
import weakref

import optree
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import functorch_optim as fo
from functorch_optim._trees.shards import as_shard_of, distributed_like

from .. import own_rules as own
from ..catalogue import OPTIMIZERS, covering, decomposes, in_six_bytes, runnable
from ..support import PACK_BELOW, batch, close, headline, loss_of, same
from .matrices_worker import equals_one_process
from .ranks import by_itself, serve, whole_of

SCHEDULE = fo.warmup_cosine_decay_schedule(0.0, 0.05, 2, 10)


def model(large=False):
    """Odd sizes shard unevenly, and the layer of width 1 leaves one rank an empty shard."""
    torch.manual_seed(0)
    wide = 2 * PACK_BELOW // 7 + 1 if large else 5  # large: just unpacked on rank 0 only
    return nn.Sequential(
        nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, wide), nn.Linear(wide, 1), nn.Linear(1, 3)
    ).double()


def ddp(net):
    return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)


def fsdp(net):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(net[2], mesh=mesh)
    return fully_shard(net, mesh=mesh)


def train(net, optimizer, start, stop, shared=True, **options):
    updater = fo.Updater(net, optimizer, **options)
    for t in range(start, stop):
        data = [part.chunk(2)[dist.get_rank()] if shared else part for part in batch(t)]
        for i, half in enumerate(zip(*[part.chunk(2) for part in data], strict=True)):
            updater.apply(lambda half: loss_of(net, half) / 2, half, accumulate=i == 0)
    return list(map(whole_of, net.parameters()))


def alone(tx, steps, large=False):
    net = model(large)
    return train(net, fo.Optimizer(net, tx, replicas=by_itself()), 0, steps, shared=False)


def resumed(wrap, tx, folder, compiled=False, large=False, **options):
    """Three steps, a distributed save and load, and three more. They must equal six."""
    options = StateDictOptions(**options)
    first, second = wrap(model(large)), wrap(model(large))
    optimizer, fresh = (fo.Optimizer(net, tx, compile=compiled) for net in (first, second))
    train(first, optimizer, 0, 3)
    saved = dict(
        zip(["model", "optimizer"], get_state_dict(first, optimizer, options=options), strict=True)
    )
    if not options.full_state_dict:
        dcp.save(saved, checkpoint_id=folder)
        saved = dict(zip(saved, get_state_dict(second, fresh, options=options), strict=True))
        dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        second,
        fresh,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=options,
    )
    result = train(second, fresh, 3, 6)
    if not options.full_state_dict:  # a full state dict shares its replicated tensors
        same(result, train(first, optimizer, 3, 6))
    close(result, alone(tx, 6, large))


def _dummy_step_seeds_nothing(folder):
    for tx in (fo.rprop(0.01), fo.asgd(0.1), headline(SCHEDULE)):
        net = fsdp(model())
        optimizer = fo.Optimizer(net, tx)
        get_state_dict(net, optimizer)
        close(train(net, optimizer, 0, 3), alone(tx, 3))


def _gathered_weights_are_not_stale(folder):
    net = fsdp(model())
    net.set_reshard_after_backward(False)
    optimizer = fo.Optimizer(net, headline())
    for t in range(3):
        data = [part.chunk(2)[dist.get_rank()] for part in batch(t)]
        optimizer.step(lambda data=data: (optimizer.zero_grad(), loss_of(net, data).backward()))
    close([p.full_tensor() for p in net.parameters()], alone(headline(), 3))


def _one_collective_a_norm(folder):
    net = fsdp(model(large=True))
    optimizer = fo.Optimizer(net, fo.chain(fo.clip_by_global_norm(1.0), fo.adamw()))
    loss_of(net, batch()).backward()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.events() if event.name.startswith("gloo:")] == [
        "gloo:all_reduce"
    ]


def _an_overflow_on_one_rank_skips_both(folder):
    net = fsdp(model())
    optimizer = fo.Optimizer(net, fo.apply_if_finite(fo.adam()))
    loss_of(net, batch()).backward()
    net[0].weight.grad.to_local()[0, 0] = torch.inf if dist.get_rank() else 0
    optimizer.step()
    same([p.full_tensor() for p in net.parameters()], list(model().parameters()))


def _updater_over_a_foreign_optimizer(folder):
    for wrap in (ddp, fsdp):
        net = wrap(model())
        updater = fo.Updater(
            net, torch.optim.AdamW(net.parameters(), 0.01, foreach=False), "agc", 0.05, sam=fo.sam()
        )
        for t in range(3):
            updater.apply(
                functools.partial(
                    loss_of, net, [part.chunk(2)[dist.get_rank()] for part in batch(t)]
                )
            )
        tx = fo.chain(fo.adaptive_grad_clip(0.05, mask=~fo.glob("4.*")), fo.sam(), fo.adamw(0.01))
        close(train(net, updater.optimizer, 0, 0), alone(tx, 3))


def _one_step(net, optimizer):
    (loss := loss_of(net, [x.chunk(2)[dist.get_rank()] for x in batch()])).backward()
    optimizer.step(lambda: loss)


def _what_would_be_rank_local_is_refused(folder):
    clipped = fo.chain(fo.clip_by_global_norm(1.0), fo.adam())
    for knows_the_module, message in [(False, "give the optimizer the model"), (True, "lacks")]:
        net = ddp(model())
        options = {"tx": clipped, "module": net if knows_the_module else None}
        with pytest.raises(ValueError, match=f"{message}.*ZeroRedundancyOptimizer"):
            _one_step(net, ZeroRedundancyOptimizer(net.parameters(), fo.Optimizer, **options))
        same(list(net.parameters()), list(model().parameters()))
    net = ddp(model())
    optimizer = ZeroRedundancyOptimizer(net.parameters(), fo.Optimizer, tx=fo.adam(0.1))
    close(train(net, optimizer, 0, 3), alone(fo.adam(0.1), 3))


def _ranks_must_be_declared_where_they_matter(folder):
    clipped = fo.chain(fo.clip_by_global_norm(0.1), fo.sgd(0.1))
    for tx, message in [(clipped, "give the optimizer the model"), (fo.polyak_sgd(9.0), "part")]:
        expected = alone(tx, 3)
        net = ddp(model())
        with pytest.raises(ValueError, match=f"{message}.*module=.*replicas="):
            _one_step(net, fo.Optimizer(net.parameters(), tx))
        same(list(net.parameters()), list(model().parameters()))
        for wrap, declared in [
            (ddp, lambda net: {"module": net}),
            (ddp, lambda net: {"module": nn.Sequential(net)}),
            (ddp, lambda net: {"replicas": dist.group.WORLD}),
            (fsdp, lambda net: {}),
        ]:
            net = wrap(model())
            close(train(net, fo.Optimizer(net.parameters(), tx, **declared(net)), 0, 3), expected)
    net = ddp(model())
    with pytest.raises(ValueError, match="DistributedDataParallel model"):
        _one_step(net, fo.Optimizer(net.module, fo.polyak_sgd()))


def _a_rank_may_train_by_itself(folder):
    net, twin = model(), model()
    data = batch(dist.get_rank())
    ours = fo.optim.LBFGS(net.parameters(), max_iter=3, replicas=by_itself())
    for each, optimizer in [(net, ours), (twin, torch.optim.LBFGS(twin.parameters(), max_iter=3))]:
        fo.Updater(each, optimizer).apply(loss_of, each, data)
    close(list(net.parameters()), list(twin.parameters()))


def _fsdp1_is_refused(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        net = FullyShardedDataParallel(
            model(), device_id=torch.device("cpu"), use_orig_params=original
        )
        with pytest.raises(ValueError, match="FSDP2"):
            fo.Optimizer(net, fo.adam())


def _a_plain_function_sees_dtensors(folder):
    def normalise(updates, state, params):
        return {name: u / u.square().sum().sqrt() for name, u in updates.items()}, state

    tx = fo.chain(fo.GradientTransformation(lambda params: (), normalise), fo.adam(0.01))
    net = fsdp(model())
    close(train(net, fo.Optimizer(net, tx), 0, 3), alone(tx, 3))


def _a_users_elementwise_rule_runs_on_shards(folder):
    mixed = fo.chain(own.soft_momentum(), own.older_norm(), own.vote(), own.reads_settings())
    resumed(fsdp, fo.chain(mixed, fo.sgd(0.1)), folder)


def _a_setting_may_switch_on_a_norm(folder):
    settings = types.SimpleNamespace(normalize=False)

    class late(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return (grad / grad.norm() if settings.normalize else grad), {}

    def result(net, shared):
        optimizer = fo.Optimizer(net, fo.chain(late(), fo.sgd(0.1)))
        for t, settings.normalize in enumerate((False, True)):
            found = train(net, optimizer, t, t + 1, shared)
        return found

    close(result(fsdp(model()), True), result(model(), False))


def _stateless_functions_run_on_shards(folder):
    for stateless in (
        fo.stateless_with_tree_map(lambda update, param: update / 2 + param),
        fo.stateless_with_tree_map(lambda update, param: update / update.norm()),
        fo.stateless(lambda updates, params: optree.tree_map(torch.add, updates, params)),
    ):
        tx, net = fo.chain(stateless, fo.sgd(0.1)), fsdp(model())
        close(train(net, fo.Optimizer(net, tx), 0, 2), alone(tx, 2))


def _offloaded_state_is_what_the_engine_steps(folder):
    """A mesh that says "cpu:0" differs from its shards' device, as a GPU's does when offloaded."""
    mesh, tx = init_device_mesh("cpu", (2,)), headline(SCHEDULE)
    net = fully_shard(model(), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    optimizer = fo.Optimizer(net, tx)

    def offloaded(kind):
        for param in net.parameters():  # DTensor's caches may give some another, equal mesh.
            param.device_mesh._device_type = kind

    step = optimizer._adapter.prepare

    def prepare(*args, **kwargs):
        offloaded("cpu:0")
        try:
            return step(*args, **kwargs)
        finally:
            offloaded("cpu")

    optimizer._adapter.prepare = prepare
    train(net, optimizer, 0, 3, grad_scaler=torch.amp.GradScaler("cpu"))
    fresh = fo.Optimizer(net, tx)
    fresh.load_state_dict(optimizer.state_dict())
    close(train(net, fresh, 3, 6), alone(tx, 6))


def _parameters_may_be_swapped_for_shards(folder):
    """As Accelerate prepares FSDP2."""
    net, tx = model(), headline(SCHEDULE)
    optimizer = fo.Optimizer(net, tx)
    whole = [weakref.ref(param.untyped_storage()) for param in net.parameters()]
    optimizer.param_groups[0]["params"][:] = [torch.empty(1) for _ in whole]
    optimizer.param_groups[0]["params"] = list(fsdp(net).parameters())
    gc.collect()
    assert not any(memory() for memory in whole)
    close(train(net, optimizer, 0, 3, grad_scaler=torch.amp.GradScaler("cpu")), alone(tx, 3))


def _a_model_may_be_only_partly_tensor_parallel(folder):
    def parallel():
        torch.manual_seed(0)
        layers = nn.Linear(4, 6), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)
        return nn.Sequential(*layers).double()

    tx, plain = fo.chain(fo.sam(), fo.adamw(0.01)), parallel()
    clipped = fo.chain(fo.clip_by_global_norm(0.1), tx)
    expected = train(plain, fo.Optimizer(plain, clipped), 0, 3, shared=False)
    for scaled, (chain, clip) in itertools.product(
        [False, True], [(clipped, {}), (tx, {"clip_fn": "norm", "clip_value": 0.1})]
    ):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        net = parallelize_module(parallel(), init_device_mesh("cpu", (2,)), plan)
        scaler = torch.amp.GradScaler("cpu") if scaled else None
        close(
            train(net, fo.Optimizer(net, chain), 0, 3, False, grad_scaler=scaler, **clip), expected
        )
    before, scale = train(net, fo.Optimizer(net, tx), 0, 0), scaler.get_scale()
    net[0].bias.register_hook(lambda grad: grad * (torch.inf if dist.get_rank() else 1))
    same(train(net, fo.Optimizer(net, fo.adamw()), 0, 1, False, grad_scaler=scaler), before)
    assert scaler.get_scale() == scale / 2  # on both ranks, though only one has overflowed


def _six_bytes_on_shards_equal_one_process(folder):
    """With gradients that are the same in every process, the random bits must be too."""

    def build(sharded, tx, **options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(128, 1025, bias=False), nn.Linear(64, 3), nn.Linear(64, 1))
        net = net.bfloat16()
        net = fully_shard(net, mesh=init_device_mesh("cpu", (2,))) if sharded else net
        return net, fo.Optimizer(net, tx, **options)

    def stepped(net, optimizer, steps):
        for t in steps:
            for param in net.parameters():
                whole = torch.randn(param.shape, generator=torch.Generator().manual_seed(t))
                param.grad = distributed_like(whole.bfloat16(), param)
            optimizer.step()
        return [whole_of(param) for param in net.parameters()]

    # A vector's shards may end within a block, so it gets bf16.
    matrices = fo.compress_state(fo.adamw(2.0**-10), torch.int8, fo.min_ndim(2))
    explicit = in_six_bytes(matrices, torch.bfloat16)
    tx, expected = in_six_bytes(fo.adamw(2.0**-10)), stepped(*build(False, explicit), range(4))
    net, optimizer = build(True, tx)
    stepped(net, optimizer, range(2))
    assert isinstance(optimizer.state[net[0].weight]["exp_avg_scales"], DTensor)
    dcp.save(dict(zip("mo", get_state_dict(net, optimizer), strict=True)), checkpoint_id=folder)
    for fresh in (build(True, tx), build(False, explicit)):  # on two ranks, and on one
        saved = dict(zip("mo", get_state_dict(*fresh), strict=True))
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(*fresh, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        same(stepped(*fresh, range(2, 4)), expected)
    twin_net, twin = build(True, tx)
    twin_net.load_state_dict(net.state_dict())
    twin.load_state_dict(optimizer.state_dict())
    same(stepped(twin_net, twin, range(2, 4)), expected)
    _, exact = build(True, fo.adamw(2.0**-10))
    exact.load_state_dict(optimizer.state_dict())
    before = whole_of(optimizer.state[net[0].weight]["exp_avg_sq_scales"])
    optimizer.load_state_dict(exact.state_dict())
    after = whole_of(optimizer.state[net[0].weight]["exp_avg_sq_scales"])
    assert (before == after).float().mean() > 0.9
    for ours, theirs in zip(stepped(net, optimizer, range(2, 4)), expected, strict=True):
        assert (ours != theirs).float().mean() < 0.01


def _offloaded_scales_are_the_shards_themselves(folder):
    param = fsdp(nn.Sequential(*model()[:2], nn.Linear(128, 5)))[2].weight
    mesh = param.device_mesh
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(mesh), "device_type", "cuda")
        shard = torch.ones(len(param.to_local()), 2)
        scales = as_shard_of(shard, param, torch.Size([5, 2]))
    assert scales.shape == (5, 2) and scales.placements == param.placements
    assert scales.to_local().data_ptr() == shard.data_ptr()


def _replicas_round_alike(folder):
    net = ddp(model().bfloat16())
    optimizer = fo.Optimizer(net, in_six_bytes(fo.adamw(1e-3)))
    torch.manual_seed(dist.get_rank())
    for t in range(3):
        optimizer.zero_grad()
        loss_of(net, batch(2 * t + dist.get_rank(), dtype=torch.bfloat16)).backward()
        optimizer.step()
    both = [None, None]
    dist.all_gather_object(both, [param.detach() for param in net.parameters()])
    same(*both)


def _ranks_decide_by_the_mean_of_their_losses(folder):
    def final(wrap, tx):
        net = wrap(model()) if wrap else model()
        optimizer = fo.Optimizer(net, tx, replicas=None if wrap else by_itself())
        data = [x.chunk(2)[dist.get_rank()] if wrap else x for x in batch()]

        def closure():
            optimizer.zero_grad(set_to_none=False)
            (loss := loss_of(net, data)).backward()
            return loss

        for _ in range(4):
            optimizer.step(closure)
        return list(map(whole_of, net.parameters()))

    searching = fo.chain(fo.adam(1.0), fo.scale_by_zoom_linesearch(9))
    curved = fo.sophia(0.1, gamma=100.0, update_interval=2)
    for tx in (fo.lbfgs(30.0), searching):
        close(final(ddp, tx), final(None, tx))
    close(final(fsdp, tx := fo.polyak_sgd(9.0)), final(None, tx))
    close(final(ddp, curved), final(None, curved))
    with pytest.raises(ValueError, match="DistributedDataParallel model"):
        final(lambda net: net, curved)
    net = model()
    with pytest.raises(ValueError, match="the Hessian of its own batch"):
        train(net, fo.Optimizer(net, curved, replicas=dist.group.WORLD), 0, 1)
    with pytest.raises(ValueError, match="is a DTensor"):
        fo.Optimizer(fsdp(model()), fo.lbfgs())


def _steps_in_backward_need_fsdp_around_all(folder):
    partly = model()
    fully_shard(partly[2], mesh=init_device_mesh("cpu", (2,)))
    for net in (ddp(model()), partly, model()):
        with pytest.raises(ValueError, match="before the gradients are averaged"):
            fo.Optimizer(net, fo.adamw(), step_in_backward=True)


def _a_monitor_reports_the_norms_of_whole_leaves(folder):
    net, whole = fsdp(model()), model()
    optimizer = fo.Optimizer(net, fo.monitor(fo.chain(fo.clip_by_global_norm(0.1), fo.adamw(0.1))))
    before = list(map(whole_of, whole.parameters()))
    loss_of(whole, batch(0)).backward()
    after = train(net, optimizer, 0, 1)
    for (name, param), old, new in zip(whole.named_parameters(), before, after, strict=True):
        reported = [optimizer.metrics()[f"{key}/{name}"] for key in ("grad", "update", "weight")]
        close(reported, [param.grad.norm(), (new - old).norm(), old.norm()])


def _rows_move_between_ranks(folder):
    mesh, rows = init_device_mesh("cpu", (2,)), [4, -1, 0, 0, 3, 1, -1]
    torch.manual_seed(0)
    start, results = torch.randn(5, 64), []
    tx = fo.chain(fo.compress_state(fo.adamw(0.1), torch.int8), fo.average_weights())
    for place in (torch.clone, lambda x: distribute_tensor(x, mesh, [Shard(0)])):
        old = nn.Parameter(place(start))
        optimizer = fo.Optimizer([old], tx)
        old.grad = old.detach().sin()
        optimizer.step()
        new = nn.Parameter(place(whole_of(old)[rows]))
        optimizer.reindex(old, new, rows)
        new.grad = new.detach().sin()
        optimizer.step()
        results.append([whole_of(new), whole_of(optimizer.state[new]["average"])])
    close(*results, 1e-6)


SCENARIOS = {
    **{
        f"headline-{wrap.__name__}-{'compiled' if compiled else 'eager'}": functools.partial(
            resumed, wrap, headline(SCHEDULE), compiled=compiled, large=True
        )
        for wrap in (ddp, fsdp)
        for compiled in (False, True)
    },
    "whole-leaves-compiled": functools.partial(
        equals_one_process,
        fo.chain(fo.freeze(~fo.glob("bias")), fo.add_noise(0.1, 0.5), fo.scale(-0.1)),
        compile=True,
    ),
    "flattened-checkpoint": functools.partial(
        resumed, fsdp, headline(SCHEDULE), flatten_optimizer_state_dict=True
    ),
    "full-checkpoint": functools.partial(resumed, fsdp, headline(SCHEDULE), full_state_dict=True),
    **{
        f"fsdp-{name}": functools.partial(resumed, fsdp, runnable(name))
        for name in sorted({*OPTIMIZERS, *covering()} - {"compress_state"})
        if not decomposes(name)  # which magnifies a gradient's last digit: see matrices_worker.py
    },
    "fsdp-bfloat16-state": functools.partial(
        resumed, fsdp, runnable("compress_state", dtype=torch.bfloat16)
    ),
    **{
        scenario.__name__.strip("_"): scenario
        for scenario in (
            _dummy_step_seeds_nothing,
            _gathered_weights_are_not_stale,
            _one_collective_a_norm,
            _a_monitor_reports_the_norms_of_whole_leaves,
            _rows_move_between_ranks,
            _an_overflow_on_one_rank_skips_both,
            _updater_over_a_foreign_optimizer,
            _what_would_be_rank_local_is_refused,
            _ranks_must_be_declared_where_they_matter,
            _a_rank_may_train_by_itself,
            _fsdp1_is_refused,
            _a_plain_function_sees_dtensors,
            _offloaded_state_is_what_the_engine_steps,
            _parameters_may_be_swapped_for_shards,
            _a_model_may_be_only_partly_tensor_parallel,
            _a_users_elementwise_rule_runs_on_shards,
            _a_setting_may_switch_on_a_norm,
            _stateless_functions_run_on_shards,
            _six_bytes_on_shards_equal_one_process,
            _offloaded_scales_are_the_shards_themselves,
            _replicas_round_alike,
            _ranks_decide_by_the_mean_of_their_losses,
            _steps_in_backward_need_fsdp_around_all,
        )
    },
}


if __name__ == "__main__":
    serve(SCENARIOS)
