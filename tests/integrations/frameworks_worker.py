"""One of the two ranks of `test_frameworks.py`. Only these processes can import the frameworks."""

import dataclasses
import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import functorch_optim as fo
from functorch_optim import optim

from ..engine.ranks import serve, whole_of
from ..support import batch, close, loss_of, same

STEPS = 6


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))


def own_half(t):
    return [part.chunk(2)[dist.get_rank()] for part in batch(t, dtype=torch.float32)]


def two_groups(net):
    weights = {"params": [net[0].weight, net[2].weight], "weight_decay": 0.1}
    biases = {"params": [net[0].bias, net[2].bias], "weight_decay": 0.0, "lr": 0.02}
    return [weights, biases]


def decay(step):
    return 0.8**step


def in_one_process(build):
    optimizer = build(net := model())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
    for t in range(STEPS):
        optimizer.zero_grad()
        loss_of(net, batch(t, dtype=torch.float32)).backward()
        optimizer.step()
        scheduler.step()
    return list(net.parameters())


def deepspeed_engine(stage, build, scheduled=True):
    import deepspeed

    os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(dist.get_rank())
    os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"] = "2"
    optimizer = build(net := model())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay) if scheduled else None
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    }
    arguments = {"model": net, "optimizer": optimizer, "lr_scheduler": scheduler, "config": config}
    return deepspeed.initialize(**arguments)[0]


def deepspeed_steps(engine, steps):
    import deepspeed

    for t in steps:
        engine.backward(loss_of(engine, own_half(t)))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return list(map(whole_of, engine.parameters()))


def deepspeed_trains_and_resumes(stage, folder):
    def torchs(net):
        return torch.optim.AdamW(two_groups(net), lr=0.05)

    def as_a_class(net):
        return optim.AdamW(two_groups(net), lr=0.05)

    def as_a_chain(net):
        return fo.Optimizer(two_groups(net), fo.adamw(0.05))

    expected = deepspeed_steps(deepspeed_engine(stage, torchs), range(STEPS))
    close(expected, in_one_process(torchs), 1e-5)
    for saving, loading in [(as_a_class,) * 2, (as_a_chain,) * 2, (torchs, as_a_class)]:
        first = deepspeed_engine(stage, saving)
        deepspeed_steps(first, range(3))
        first.save_checkpoint(folder, "middle")
        second = deepspeed_engine(stage, loading)
        second.load_checkpoint(folder, "middle")
        for engine in (first, second):
            close(deepspeed_steps(engine, range(3, STEPS)), expected, 1e-6)


def deepspeed_refuses_what_would_be_wrong(stage, folder):
    for tx, message in [
        (fo.adamw(mask=fo.min_ndim(2)), "names or shapes"),
        (fo.chain(fo.clip_by_global_norm(1.0), fo.adamw()), "sums over parameters"),
        (fo.adafactor(), "flat pieces"),
        (fo.adamw(fo.linear_schedule(0.1, 0.0, 9)), "run fast"),
    ]:

        def build(net, tx=tx):
            return fo.Optimizer([{"params": g["params"]} for g in two_groups(net)], tx)

        with pytest.raises(ValueError, match=message):
            deepspeed_steps(deepspeed_engine(stage, build, scheduled=False), range(1))


def torchtitan_container(base, options):
    from torchtitan.components.optim.optimizer import BaseOptimizer, OptimizersContainer

    class Configured(base, BaseOptimizer):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(BaseOptimizer.Config):
            pass

        def __init__(self, config, *, params):
            super().__init__(params, **options)

    net = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    parts = [Configured.Config(pattern="weight"), Configured.Config(pattern="bias")]
    return net, OptimizersContainer(OptimizersContainer.Config(optimizers=parts), model_parts=[net])


def torchtitan_steps(net, container, steps):
    for t in steps:
        container.zero_grad()
        loss_of(net, own_half(t)).backward()
        container.step()
    return list(map(whole_of, net.parameters()))


def torchtitan_trains_and_resumes(name, options, folder):
    torchs = getattr(torch.optim, name), options
    as_a_class = getattr(optim, name), options
    as_a_chain = fo.Optimizer, {"tx": getattr(fo, name.lower())(**options)}
    expected = torchtitan_steps(*torchtitan_container(*torchs), range(STEPS))
    pairs = [(as_a_class,) * 2, (as_a_chain,) * 2, (torchs, as_a_class), (as_a_class, torchs)]
    for i, (saving, loading) in enumerate(pairs):
        first = torchtitan_container(*saving)
        torchtitan_steps(*first, range(3))
        dcp.save({"model": first[0], "optimizer": first[1]}, checkpoint_id=folder / str(i))
        second = torchtitan_container(*loading)
        dcp.load({"model": second[0], "optimizer": second[1]}, checkpoint_id=folder / str(i))
        ends = [torchtitan_steps(*run, range(3, STEPS)) for run in (first, second)]
        close(ends, [expected] * 2, 1e-6)
        if saving is loading:
            same(*ends)


SCENARIOS = {
    **{f"zero-{n}": functools.partial(deepspeed_trains_and_resumes, n) for n in (1, 2, 3)},
    **{
        f"zero-{n}-refusals": functools.partial(deepspeed_refuses_what_would_be_wrong, n)
        for n in (1, 2, 3)
    },
    "torchtitan-adamw": functools.partial(torchtitan_trains_and_resumes, "AdamW", {"lr": 0.05}),
    "torchtitan-sgd": functools.partial(
        torchtitan_trains_and_resumes, "SGD", {"lr": 0.05, "momentum": 0.9}
    ),
}

if __name__ == "__main__":
    serve(SCENARIOS)
