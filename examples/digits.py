"""scikit-learn's handwritten digits, and the small network that the examples train on them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

_images, _labels = load_digits(return_X_y=True)
_split = train_test_split(_images / 16, _labels, test_size=389, random_state=0, stratify=_labels)
TRAIN_X, TEST_X = (torch.tensor(part, dtype=torch.float32) for part in _split[:2])
TRAIN_Y, TEST_Y = (torch.tensor(part) for part in _split[2:])
BATCH_SIZE = 64
STEPS_PER_EPOCH = len(TRAIN_X) // BATCH_SIZE


def network() -> nn.Module:
    torch.manual_seed(0)
    layers = {
        "hidden": nn.Linear(64, 256),
        "norm": nn.LayerNorm(256),
        "act": nn.GELU(),
        "head": nn.Linear(256, 10),
    }
    return nn.Sequential(OrderedDict(layers))


def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
    order = torch.randperm(len(TRAIN_X), generator=torch.Generator().manual_seed(epoch))
    for rows in order.split(BATCH_SIZE):
        yield TRAIN_X[rows], TRAIN_Y[rows]


@torch.no_grad()
def accuracy(model: Callable[[Tensor], Tensor], device: str = "cpu") -> float:
    """On the held-out images."""
    return (model(TEST_X.to(device)).argmax(1).cpu() == TEST_Y).float().mean().item()
