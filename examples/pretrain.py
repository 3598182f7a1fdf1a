"""Pretrain a small transformer on the bytes of a text, with Muon under FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/pretrain.py book.txt checkpoints/

Spikes of the gradient are skipped. Stop it, or pass --stop-at, and run it again on any number of
ranks: it goes on from its last distributed checkpoint, as if it had not stopped.
"""

import argparse
import os
import pathlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import functorch_optim as fo

WIDTH, LAYERS, HEADS, LENGTH, BATCH, SAVE_EVERY = 64, 2, 4, 64, 24, 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=pathlib.Path)
parser.add_argument("checkpoints", type=pathlib.Path)
parser.add_argument("--steps", type=int, default=300, help="the length of the schedule")
parser.add_argument("--stop-at", type=int, help="save and stop after this step")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
rank, ranks = dist.get_rank(), dist.get_world_size()
if BATCH % ranks:
    parser.error(f"The number of ranks must divide the batch of {BATCH}.")


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        x = self.wte(rows[:, :-1]) + self.wpe.weight
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return nn.functional.cross_entropy(self.lm_head(self.norm(x)).mT, rows[:, 1:])


torch.manual_seed(0)
model = Transformer().to(device)
for module in (*model.layers, model):
    fully_shard(module, mesh=mesh)

rate = fo.warmup_cosine_decay_schedule(0.0, 0.02, options.steps // 10, options.steps)
muon = fo.muon_with_adamw(rate, ns_coefficients="polar_express", mask=fo.min_ndim(2))
# The clip stands inside, where it cannot hide a spike.
optimizer = fo.Optimizer(model, fo.skip_spikes(fo.chain(fo.clip_by_global_norm(1.0), muon)))

tokens = torch.tensor(list(options.text.read_bytes()), device=device)
training, held_out = (x.unfold(0, LENGTH + 1, 1) for x in tokens.split(len(tokens) * 9 // 10))


def batch(rows: Tensor, seed: int) -> Tensor:
    """It depends on the seed alone, so that a resumed run needs no state for its data."""
    generator = torch.Generator().manual_seed(seed)
    return rows[torch.randint(len(rows), (BATCH,), generator=generator)]


def checkpoint() -> dict:
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


# dcp writes `.metadata` last, so a save that was cut short is passed over.
done = max([int(path.parent.name) for path in options.checkpoints.glob("*/.metadata")], default=0)
if done:
    dcp.load(saved := checkpoint(), checkpoint_id=options.checkpoints / str(done))
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

last = options.stop_at or options.steps
for step in range(done + 1, last + 1):
    model(batch(training, step)[rank::ranks]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % SAVE_EVERY == 0 or step == last:
        dcp.save(checkpoint(), checkpoint_id=options.checkpoints / str(step))
        with torch.no_grad():
            loss, skipped = model(batch(held_out, 0)), optimizer.metrics()["skipped_steps"]
        model.reshard()  # No backward pass follows, which would free the gathered weights.
        if rank == 0:
            print(f"step {step}: held-out loss {loss:.4f}, {skipped:.0f} steps skipped")

dist.destroy_process_group()
