"""Replicas, pipelines, the traffic under FSDP2, steps in its backward pass, and pure DTensors."""

import contextlib
import copy
import functools
from collections import OrderedDict

import optree
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.flop_counter import FlopCounterMode

import functorch_optim as fo
from functorch_optim._adapter.freed import FreedGradient
from functorch_optim._trees.shards import distributed_like, local

from ..support import batch, close, headline, loss_of, random_params, same, through_a_file
from .matrices_worker import CHAINS, MORE, alone, fsdp, model, placed, trained
from .ranks import by_itself, serve, whole_of

ALIKE = {f"w{i}": (8, 12) for i in range(16)}


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def from_all(value, group=None):
    found = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, value, group)
    return found


def as_replicas(tx, shapes=None):
    net = model(*[shapes] * bool(shapes))
    return net, fo.Optimizer(net, tx, replicas=dist.group.WORLD)


def as_hsdp(tx, shapes=None):
    mesh, holder = mesh_of(2, dist.get_world_size() // 2), nn.Module()
    for name, param in model(*[shapes] * bool(shapes)).items():
        holder.register_parameter(name, param)
    return fully_shard(holder, mesh=mesh), fo.Optimizer(holder, tx, replicas=mesh["outer"])


def replicas_equal_one_process(tx, folder):
    for build in (as_replicas, as_hsdp):
        torch.manual_seed(0)
        result = trained(*build(tx), range(6))
        close(result, alone(tx))
        for other in from_all(result):
            same(other, result)


def replicas_resume_what_two_saved(tx, folder):
    for build in (as_replicas, as_hsdp):
        path = folder / build.__name__
        if dist.get_world_size() == 2:
            trained(*(first := build(tx)), range(3))
            dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=path)
            close(trained(*first, range(3, 6)), alone(tx))
        saved = dict(zip("mo", get_state_dict(*(second := build(tx))), strict=True))
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        close(trained(*second, range(3, 6)), alone(tx))


def _any_one_replica_can_save(folder):
    net, optimizer = as_replicas(tx := CHAINS["soap"])
    trained(net, optimizer, range(3))
    if dist.get_rank() == 1:
        saved, twin = through_a_file(optimizer.state_dict()), copy.deepcopy(net)
        (fresh := fo.Optimizer(twin, tx)).load_state_dict(saved)
        close(trained(twin, fresh, range(3, 6)), alone(tx))


def _replicas_divide_muons_arithmetic(folder):
    def arithmetic(net, optimizer):
        trained(net, optimizer, range(1))
        with FlopCounterMode(display=False) as counter:
            trained(net, optimizer, range(1))
        return counter.get_total_flops()

    tx, forms = fo.muon(), [(48, 16), (16, 16), (64, 16), (16, 64)]
    shapes = {f"block{i}_{j}": shape for i in range(4) for j, shape in enumerate(forms)}
    whole = arithmetic(net := model(shapes), fo.Optimizer(net, tx))
    for build in (as_replicas, as_hsdp):
        shares = from_all(arithmetic(*build(tx, shapes)))
        assert sum(shares) == whole > 0 and max(shares) <= 1.1 * whole / len(shares)


def _a_real_model_trains_under_ddp(folder):
    def final(group):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 3)).double()
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if group else (1, 0)
        net = nn.parallel.DistributedDataParallel(net) if group else net
        tx = fo.chain(fo.clip_by_global_norm(0.1), fo.muon_with_adamw(0.01, head=fo.glob("3.*")))
        optimizer = fo.Optimizer(net, tx, replicas=group)
        for t in range(4):
            optimizer.zero_grad()
            loss_of(net, [part.chunk(ranks)[rank] for part in batch(t)]).backward()
            optimizer.step()
        return list(map(whole_of, net.parameters()))

    close(final(dist.group.WORLD), final(None))


def _replicas_that_differ_are_refused_on_every_rank(folder):
    world, is_odd = dist.group.WORLD, dist.get_rank() == 1
    with pytest.raises(ValueError, match=r"rank 1 has 'w' as .* shape \(3, 3\)"):
        fo.Optimizer(model({"w": (2 + is_odd, 3)}), fo.muon(), replicas=world)
    with pytest.raises(ValueError, match="same chain"):
        fo.Optimizer(model(ALIKE), fo.soap() if is_odd else fo.muon(), replicas=world)
    with pytest.raises(ValueError, match=r"On rank 1: .*not a matrix"):
        fo.Optimizer(model({"w": (3,) if is_odd else (3, 3)}), fo.muon(), replicas=world)
    with pytest.raises(ValueError, match="same weights or shards"):
        fo.Optimizer(fsdp(model(ALIKE)), fo.muon(), replicas=world)
    with pytest.raises(ValueError, match="both replicas= and pipeline="):
        fo.Optimizer(model(ALIKE), fo.muon(), replicas=world, pipeline=world)
    with pytest.raises(ValueError, match="must be a process group"):
        fo.Optimizer(model(ALIKE), fo.muon(), replicas=True)


@contextlib.contextmanager
def traffic():
    """The bytes that this rank puts into each exchange."""
    sent, real = [], dist.all_to_all_single
    with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(dist, "all_to_all_single", lambda *x: sent.append(x[1].nbytes) or real(*x))
        yield sent
    collectives = [event.name for event in profile.events() if event.name.startswith("gloo:")]
    assert collectives == ["gloo:all_to_all"] * len(sent)


def _one_tensor_goes_to_the_owner_and_the_update_comes_back(folder):
    every_step = {"precondition_frequency": 1}
    for tx in (
        fo.muon(),
        fo.normuon(),
        fo.soap(**every_step),
        fo.shampoo(**every_step),
        fo.psgd_kron(),
        fo.compress_state(fo.muon(), torch.bfloat16),
    ):
        optimizer = fo.Optimizer(net := fsdp(model(ALIKE)), tx)
        trained(net, optimizer, range(2))
        with traffic() as sent:
            optimizer.step()
        assert sum(sent) == 2 * sum(param.to_local().nbytes for param in net.parameters()), tx


def _owned_state_reads_right_and_survives_what_users_do(folder):
    tx = CHAINS["shampoo"]
    runs = [(net, fo.Optimizer(net, tx)) for net in (fsdp(model()), model())]
    for t in range(5):
        for net, optimizer in runs:
            trained(net, optimizer, [t])
            if t == 1:
                optimizer.load_state_dict(optimizer.state_dict())
            elif t == 2:
                entry = optimizer.state[net.get_parameter("wide")]
                entry["gram_0"] = entry["gram_0"] / 2
                entry["exp_avg"].zero_()
            elif t == 3:
                optimizer.add_param_group({"params": []})
        close(*[optree.tree_map(whole_of, dict(o.state[n.get_parameter("wide")])) for n, o in runs])
    close(*[trained(*run, [5]) for run in runs])


def layers():
    torch.manual_seed(0)
    sizes = {"embed": (4, 6), "layers_0": (6, 6), "layers_1": (6, 6), "head": (6, 3)}
    return OrderedDict(
        (name, nn.Sequential(nn.Linear(*size), nn.Tanh()).double()) for name, size in sizes.items()
    )


def stage_of(rank, ranks):
    return nn.Sequential(OrderedDict(list(layers().items())[4 * rank // ranks :][: 4 // ranks]))


CLIP = fo.clip_by_global_norm(0.05)
PIPELINED = {
    "clip": fo.chain(CLIP, fo.sgd(0.5, momentum=0.9)),
    "muon": fo.skip_spikes(fo.chain(CLIP, fo.muon_with_adamw(0.1, mask=fo.glob("head*"))), 1.1),
    "layer decay": fo.with_layer_decay(
        fo.chain(CLIP, fo.sgd(0.5)), 0.5, blocks=r"layers_(\d+)", embeddings=fo.glob("embed*")
    ),
    "a part on one rank": fo.partition(
        {"head": (fo.glob("head*"), fo.chain(CLIP, fo.sgd(0.5))), "rest": (None, fo.lamb(0.1))}
    ),
    "prodigy": fo.prodigy(estim_lr0=0.01),
    "accumulated": fo.multi_steps(fo.chain(CLIP, fo.sgd(0.5)), 2),
    "SAM": headline(),
}


def _steps(optimizer, backward, steps):
    for t in steps:
        optimizer.step(lambda t=t: (optimizer.zero_grad(), backward(*batch(t)))[1])


def _unpipelined(tx):
    net = nn.Sequential(layers())
    _steps(optimizer := fo.Optimizer(net, tx), lambda *x: loss_of(net, x).backward(), range(5))
    return dict(net.named_parameters()), optimizer.metrics()


def _pipelined_backward(net, group):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    stage = PipelineStage(net, rank, ranks, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(stage, 4, nn.functional.mse_loss)

    def backward(x, y):
        schedule.step(*[x] * (rank == 0), target=y if rank == ranks - 1 else None)

    return backward


def _check_stage(net, optimizer, expected, metrics):
    for name, param in net.named_parameters():
        close(whole_of(param), expected[name].detach())
    for key in {"grad_norm", "skipped_steps"} & metrics.keys():
        close(optimizer.metrics()[key], metrics[key])


def a_pipeline_equals_one_process(tx, folder, **options):
    net = stage_of(dist.get_rank(), dist.get_world_size())
    backward = _pipelined_backward(net, dist.group.WORLD)
    _steps(first := fo.Optimizer(net, tx, pipeline=dist.group.WORLD, **options), backward, range(3))
    second = fo.Optimizer(net, tx, pipeline=dist.group.WORLD, **options)
    second.load_state_dict(through_a_file(first.state_dict()))
    _steps(second, backward, range(3, 5))
    _check_stage(net, second, *_unpipelined(tx))


def _gradients_of_the_whole(net):
    """Fills the gradients of a stage from a model in which all stages are put together."""

    def backward(x, y):
        whole, own = nn.Sequential(layers()), dict(net.named_parameters())
        for held in from_all({name: whole_of(param) for name, param in own.items()}):
            whole.load_state_dict(held, strict=False)
        loss_of(whole, (x, y)).backward()
        for name, param in own.items():
            param.grad = distributed_like(whole.get_parameter(name).grad, param)

    return backward


def _a_rank_of_a_pipeline_may_have_no_gradient_or_only_zeros(folder):
    def final(net, **options):
        optimizer = fo.Optimizer(net, fo.chain(CLIP, fo.adam(0.0)), **options)
        for t, factor in enumerate([0.0, None, 1.0, None, 1.0]):
            for name, param in net.named_parameters():
                own = 1.0 if name.startswith("head") else factor
                param.grad = None if own is None else own * (param.detach() + t).sin()
            optimizer.step()
            optimizer.param_groups[0]["lr"] = 0.1
        return net, optimizer

    net, optimizer = final(nn.Sequential(layers()))
    own = final(stage_of(dist.get_rank(), dist.get_world_size()), pipeline=dist.group.WORLD)
    _check_stage(*own, dict(net.named_parameters()), optimizer.metrics())


def _a_rank_of_a_pipeline_may_have_a_rate_of_zero(folder):
    def final(net, **options):
        named = net.named_parameters()
        groups = [{"params": [(name, w)], "lr": 0.1 * ("head" in name)} for name, w in named]
        optimizer = fo.Optimizer(groups, fo.chain(CLIP, fo.sgd()), **options)
        for _ in range(2):
            for param in net.parameters():
                param.grad = param.detach().sin()
            optimizer.step()
        return net, optimizer

    net, optimizer = final(nn.Sequential(layers()), replicas=by_itself())
    own = final(stage_of(dist.get_rank(), dist.get_world_size()), pipeline=dist.group.WORLD)
    _check_stage(*own, dict(net.named_parameters()), optimizer.metrics())


def _the_stages_of_a_pipeline_may_be_sharded_or_replicated(folder):
    mesh, tx = mesh_of(2, dist.get_world_size() // 2), PIPELINED["muon"]
    for is_sharded in (True, False):
        net = stage_of(mesh["outer"].get_local_rank(), 2)
        net = fully_shard(net, mesh=mesh["inner"]) if is_sharded else net
        replicas = None if is_sharded else mesh["inner"]
        optimizer = fo.Optimizer(net, tx, pipeline=mesh["outer"], replicas=replicas)
        _steps(optimizer, _gradients_of_the_whole(net), range(5))
        _check_stage(net, optimizer, *_unpipelined(tx))


def _a_pipeline_resumes_on_other_ranks(folder):
    tx, ranks = fo.chain(CLIP, fo.adam(0.1)), dist.get_world_size()
    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def begun():
        net = stage_of(dist.get_rank(), ranks)
        return net, fo.Optimizer(net, tx, pipeline=dist.group.WORLD)

    if ranks == 2:
        net, optimizer = begun()
        _steps(optimizer, _gradients_of_the_whole(net), range(3))
        saved = dict(zip("mo", get_state_dict(net, optimizer, options=options), strict=True))
        dcp.save(saved, checkpoint_id=folder)
    net, optimizer = begun()
    saved = dict(zip("mo", get_state_dict(net, optimizer, options=options), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        net, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"], options=options
    )
    _steps(optimizer, _gradients_of_the_whole(net), range(3, 5))
    _check_stage(net, optimizer, *_unpipelined(tx))


def _what_a_pipeline_cannot_add_up_is_refused_on_every_rank(folder):
    net, world = stage_of(dist.get_rank(), dist.get_world_size()), dist.group.WORLD
    for tx, message in (
        (fo.lbfgs(), "only this rank's parameters"),
        (fo.polyak_sgd(), "reads the loss"),
        (fo.chain(*[CLIP] * min(dist.get_rank(), 1), fo.sgd()), "same sums"),
        (fo.adamw(mask=fo.glob("nowhere")), "matches no parameter"),
    ):
        with pytest.raises(ValueError, match=message):
            fo.Optimizer(net, tx, pipeline=world)
    with pytest.raises(ValueError, match="several passes"):
        fo.Optimizer(net, fo.sgd(), pipeline=world, step_in_backward=True)
    with pytest.raises(ValueError, match="On rank 0: no parameter requires a gradient"):
        fo.Optimizer(copy.deepcopy(net).requires_grad_(dist.get_rank() > 0), CLIP, pipeline=world)
    for attempt in (copy.deepcopy, fo.Optimizer.functional):
        with pytest.raises(ValueError, match="this rank's alone"):
            attempt(fo.Optimizer(net, fo.sgd(), pipeline=world))
    for options in ({"clip_fn": "norm", "clip_value": 1.0}, {"sam": fo.sam()}):
        with pytest.raises(ValueError, match="only this rank's gradients"):
            fo.Updater(net, fo.Optimizer(net, fo.sgd(), pipeline=world), **options)


def _compiled_steps_share_out_the_work_too(folder):
    tx, net = CHAINS["muon"], model()
    optimizer = fo.Optimizer(net, tx, replicas=dist.group.WORLD, compile=True)
    close(trained(net, optimizer, range(6)), alone(tx))
    close(trained(net := fsdp(model()), fo.Optimizer(net, tx, compile=True), range(6)), alone(tx))
    a_pipeline_equals_one_process(PIPELINED["clip"], folder, compile=True)


def steps_in_the_backward_pass_of_fsdp(tx, folder):
    ranks, rank, net = dist.get_world_size(), dist.get_rank(), nn.Sequential(layers())
    for module in (*net, net):
        fully_shard(module, mesh=mesh_of(ranks))
    optimizer = fo.Optimizer(net, tx, step_in_backward=True)
    for t in range(5):
        before = list(map(whole_of, net.parameters()))
        for i, half in enumerate(
            zip(*[x.chunk(ranks)[rank].chunk(2) for x in batch(t)], strict=True)
        ):
            net.set_requires_gradient_sync(i == 1)
            (loss_of(net, half) / 2).backward()
        for param, old in zip(net.parameters(), before, strict=True):
            assert isinstance(param.grad, FreedGradient | None) and not whole_of(param).equal(old)
        optimizer.step()
    _check_stage(net, optimizer, *_unpipelined(tx))


def _pure_run(tx, params, steps=4):
    state, shapes = tx.init(params), {name: params[name].shape for name in sorted(params)}
    for t in range(steps):
        noise = random_params(shapes, seed=t + 1)

        def grad_fn(params, noise=noise):
            return {k: distributed_like(noise[k].to(w.dtype), w) + w / 4 for k, w in params.items()}

        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        params = fo.apply_updates(params, updates)
    return params, state


def _placements(tree):
    return [getattr(x, "placements", None) for x in optree.tree_leaves(tree)]


def the_pure_update_takes_dtensors(tx, folder):
    ranks, expected = dist.get_world_size(), _pure_run(tx, fo.detach(dict(model().items())))
    for net in (fsdp(model()), placed(model(), (ranks // 2, 2), [Replicate(), Shard(1)])):
        params = fo.detach(dict(net.named_parameters()))
        result = _pure_run(tx, params)
        assert _placements(result) == _placements((params, tx.init(params)))
        close(optree.tree_map(whole_of, result), expected)


def _pure_random_bits_do_not_depend_on_the_shards(folder):
    tx = fo.compress_state(fo.adamw(0.1), torch.int8, fo.glob("w"))
    tx, shapes = fo.chain(tx, fo.stochastic_rounding()), {"w": (8, 64), "bias": (5,)}
    runs = [
        _pure_run(tx, {name: w.detach().bfloat16() for name, w in net.named_parameters()})[0]
        for net in (fsdp(model(shapes)), model(shapes))
    ]
    same(optree.tree_map(whole_of, runs[0]), runs[1])


def _derivatives_pass_through_the_pure_update_of_dtensors(folder):
    def slopes(net, build):
        lr, params = torch.tensor(0.1, requires_grad=True), dict(net.named_parameters())
        last = _pure_run(fo.chain(fo.clip_by_global_norm(1.0), build(lr)), params, 2)[0]
        whole = [w.full_tensor() if isinstance(w, DTensor) else w for w in last.values()]
        sum(w.sin().sum() for w in whole).backward()
        return lr.grad, {name: whole_of(param.grad) for name, param in params.items()}

    for build in (fo.adam, fo.lamb, fo.muon_with_adamw):
        close(slopes(fsdp(model()), build), slopes(model(), build), 1e-6)


def _a_pure_gradient_may_be_partial_but_not_plain(folder):
    params, tx = fo.detach(dict(fsdp(model({"w": (4, 3)})).named_parameters())), fo.sgd(1.0)
    share = torch.ones(4, 3, dtype=torch.float64)
    grads = {"w": DTensor.from_local(share, params["w"].device_mesh, [Partial()])}
    update = tx.update(grads, tx.init(params), params)[0]["w"]
    assert update.placements == (Shard(0),) and (local(update) == -dist.get_world_size()).all()
    with pytest.raises(ValueError, match="Only one of 'w' and its gradient"):
        tx.update({"w": share}, tx.init(params), params)


def _each(scenario, chains):
    name = scenario.__name__
    return {f"{name}, {key}": functools.partial(scenario, tx) for key, tx in chains.items()}


def _of(chains, *names):
    return {name: chains[name] for name in names}


ALL = CHAINS | MORE
SCENARIOS = {
    **_each(replicas_equal_one_process, ALL),
    **_each(replicas_resume_what_two_saved, _of(ALL, "normuon", "shampoo", "psgd")),
    **_each(a_pipeline_equals_one_process, PIPELINED),
    **_each(
        steps_in_the_backward_pass_of_fsdp,
        {"adamw": fo.adamw(0.1), "lamb": fo.lamb(0.1), "normuon": fo.normuon_with_adamw(0.1)},
    ),
    **_each(
        the_pure_update_takes_dtensors,
        {"headline": headline(), "lamb": fo.lamb(0.1), "prodigy": fo.prodigy(estim_lr0=0.01)}
        | _of(ALL, "muon", "adafactor", "psgd", "around Adam", "cautious", "gated", "grafted"),
    ),
    **{
        scenario.__name__.strip("_"): scenario
        for scenario in (
            _any_one_replica_can_save,
            _replicas_divide_muons_arithmetic,
            _a_real_model_trains_under_ddp,
            _replicas_that_differ_are_refused_on_every_rank,
            _one_tensor_goes_to_the_owner_and_the_update_comes_back,
            _owned_state_reads_right_and_survives_what_users_do,
            _a_rank_of_a_pipeline_may_have_no_gradient_or_only_zeros,
            _a_rank_of_a_pipeline_may_have_a_rate_of_zero,
            _the_stages_of_a_pipeline_may_be_sharded_or_replicated,
            _a_pipeline_resumes_on_other_ranks,
            _what_a_pipeline_cannot_add_up_is_refused_on_every_rank,
            _compiled_steps_share_out_the_work_too,
            _pure_random_bits_do_not_depend_on_the_shards,
            _derivatives_pass_through_the_pure_update_of_dtensors,
            _a_pure_gradient_may_be_partial_but_not_plain,
        )
    },
}

if __name__ == "__main__":
    serve(SCENARIOS)
