"""SAM and a global clip on a model that FSDP2 shards, with a distributed checkpoint.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py checkpoints/

Run it again with more --epochs, and it resumes.
"""

import argparse
import os
import pathlib
from functools import partial

import digits
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import functorch_optim as fo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=pathlib.Path)
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
rank, ranks = dist.get_rank(), dist.get_world_size()

model = fully_shard(digits.network(), mesh=mesh)
tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sam(0.05), fo.adamw(5e-3, mask=fo.min_ndim(2)))
optimizer = fo.Optimizer(model, tx)  # after sharding, which replaces the parameters


def checkpoint(epochs_done: int) -> dict:
    weights, state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": state, "epochs": epochs_done}


def closure(x: Tensor, y: Tensor) -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()


saved = checkpoint(0)
if (options.checkpoint / ".metadata").exists():
    dcp.load(saved, checkpoint_id=options.checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

for epoch in range(saved["epochs"], options.epochs):
    for x, y in digits.batches(epoch):
        optimizer.step(partial(closure, x[rank::ranks], y[rank::ranks]))
    dcp.save(checkpoint(epoch + 1), checkpoint_id=options.checkpoint)
    accuracy = digits.accuracy(model, device)
    if rank == 0:
        print(f"epoch {epoch + 1}: held-out accuracy {accuracy:.1%}")

dist.destroy_process_group()
