"""SAM under float16 autocast, a GradScaler and gradient accumulation, through the Updater."""

import digits
import torch
from torch import Tensor

import functorch_optim as fo

EPOCHS, MICRO_BATCHES = 5, 4
device = "cuda" if torch.cuda.is_available() else "cpu"
model = digits.network().to(device)

tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sam(0.05), fo.adamw(5e-3, mask=fo.min_ndim(2)))
updater = fo.Updater(model, fo.Optimizer(model, tx), grad_scaler=torch.amp.GradScaler(device))


def loss_fn(x: Tensor, y: Tensor) -> Tensor:
    with torch.autocast(device, torch.float16):
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    return loss / MICRO_BATCHES  # gradients are summed


for epoch in range(EPOCHS):
    for x, y in digits.batches(epoch):
        parts = zip(x.chunk(MICRO_BATCHES), y.chunk(MICRO_BATCHES), strict=True)
        for i, part in enumerate(parts, start=1):
            updater.apply(loss_fn, *part, accumulate=i < MICRO_BATCHES)
    print(f"epoch {epoch + 1}: held-out accuracy {digits.accuracy(model, device):.1%}")
