"""Train from a recipe, such as examples/recipe.yaml. It needs PyYAML and the extra `config`."""

import argparse
import pathlib

import digits
import torch
import yaml
from torch import Tensor

import functorch_optim as fo
from functorch_optim.config import from_config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe", type=pathlib.Path)
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

model = digits.network()
try:
    recipe = yaml.safe_load(options.recipe.read_bytes())
    tx = from_config(recipe, epochs=options.epochs, steps_per_epoch=digits.STEPS_PER_EPOCH)
    updater = fo.Updater(model, fo.Optimizer(model, tx))
except (OSError, ValueError, yaml.YAMLError) as error:
    parser.exit(2, f"{options.recipe}: {error}\n")
print(fo.describe(tx, model), end="\n\n")


def loss_fn(x: Tensor, y: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(model(x), y)


for epoch in range(options.epochs):
    for x, y in digits.batches(epoch):
        updater.apply(loss_fn, x, y)
    print(f"epoch {epoch + 1}: held-out accuracy {digits.accuracy(model):.1%}")
