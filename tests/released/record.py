"""Record a release: `python -m tests.released.record COMMIT`, with that commit installed.

It writes the public signatures and a small run of every case to `tests/data`. A record is
written once and never again. Only the last release's signatures are kept.
"""

import importlib
import inspect
import json
import lzma
import pathlib
import pickle
import re
import sys

import optree
import torch

import functorch_optim as fo

from ..support import Run, cloned, random_params, through_a_file
from .cases import (
    CHAINS,
    CLASSES,
    NAMEDTUPLE_CHAIN,
    WITH_A_LOSS,
    Layer,
    namedtuple_steps,
    optimizer_of_a_class,
    optimizer_with_a_loss,
    shapes_for,
    steps_with_a_loss,
)

DATA = pathlib.Path(__file__).parent.parent / "data"
STEPS = 4  # before the checkpoint, and as many again after it
MODULES = [
    "",
    ".config",
    ".config.dlk",
    ".config.genforce",
    ".config.openocr",
    ".integrations.lightning",
    ".integrations.transformers",
    ".optim",
    ".pinned",
    ".projections",
    ".testing",
    ".testing.strategies",
    ".tree",
]


def public_objects():
    modules = [importlib.import_module("functorch_optim" + suffix) for suffix in MODULES]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def _without_address(default):
    return re.sub(" at 0x[0-9a-f]+", "", repr(default))


def parameters(value):
    """Each parameter's name, kind and default, or None for what has no signature of its own."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _without_address(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def signatures():
    found = {}
    for name, value in public_objects().items():
        found[name] = parameters(value)
        for base in value.__mro__ if inspect.isclass(value) else ():
            if base.__module__.startswith("functorch_optim"):
                for member in [member for member in vars(base) if not member.startswith("_")]:
                    found[f"{name}.{member}"] = parameters(getattr(value, member))
    return found


def _run(name, tx):
    start = random_params(shapes_for(name))
    pure, adapter = (Run(form, tx, start).step(times=STEPS) for form in ("pure", "adapter"))
    return {
        "start": start,
        "middle": cloned(pure.params),
        "pure": pure.checkpoint(),
        "adapter": adapter.checkpoint(),
        "pickled chain": pickle.dumps(tx),
        "pickled step": pickle.dumps(fo.make_step(tx)),
        "pickled optimizer": pickle.dumps((adapter.named, adapter.optimizer)),
        "end": pure.step(times=STEPS).params,
        "evaluated": fo.eval_params(tx, pure.state, pure.params),
    }


def _run_with_a_loss(name, named, optimizer):
    return {
        "middle": steps_with_a_loss(name, named, optimizer, STEPS),
        "checkpoint": through_a_file(optimizer.state_dict()),
        "pickle": pickle.dumps((named, optimizer)),
        "end": steps_with_a_loss(name, named, optimizer, STEPS),
    }


def _namedtuple_run():
    start = [Layer(*random_params({"w": (3, 2), "b": (3,)}, seed=s).values()) for s in range(2)]
    middle, state = namedtuple_steps(start, NAMEDTUPLE_CHAIN.init(start), STEPS)
    trees = {"start": start, "middle": middle, "end": namedtuple_steps(middle, state, STEPS)[0]}
    return {
        **{key: optree.tree_leaves(tree) for key, tree in trees.items()},
        "checkpoint": fo.state_dict(NAMEDTUPLE_CHAIN, state),
    }


def _pickled_updater():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1).double()
    optimizer = fo.Optimizer(model, fo.chain(fo.sam(), fo.adam(0.1)))
    updater = fo.Updater(model, optimizer, "agc", 0.1)
    updater.apply(lambda: model.weight.sin().sum() + model.bias.sin().sum())
    saved = pickle.dumps(updater)
    updater.apply(lambda: model.weight.sin().sum() + model.bias.sin().sum())
    return {"pickle": saved, "end": cloned(list(model.parameters()))}


def _results():
    """What calls return, which a user may have saved beside a checkpoint."""
    optimizer = fo.Optimizer(torch.nn.Linear(2, 1), fo.sgd())
    return {
        "report": optimizer.load_state_dict(optimizer.state_dict()),
        "minimum": fo.minimize(lambda w: (w - 2).square().sum(), torch.zeros(1)),
    }


def main(commit):
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures().items()]
    with (DATA / f"{commit}.signatures.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
    callables = {n: v for n, v in public_objects().items() if parameters(v) is not None}
    record = {
        "chains": {name: _run(name, tx) for name, tx in CHAINS.items()},
        "with a loss": {
            name: _run_with_a_loss(name, *optimizer_with_a_loss(name, weights))
            for name, (_, weights) in WITH_A_LOSS.items()
        },
        "classes": {name: _run_with_a_loss(name, *optimizer_of_a_class(name)) for name in CLASSES},
        "results": pickle.dumps(_results()),
        "description": pickle.dumps(fo.describe(CHAINS["adamw"], random_params())),
        "namedtuples": _namedtuple_run(),
        "updater": _pickled_updater(),
        "pickled names": {name: pickle.dumps(value) for name, value in callables.items()},
    }
    with lzma.open(DATA / f"{commit}.runs.pickle.xz", "xb") as file:
        pickle.dump(record, file)


if __name__ == "__main__":
    main(sys.argv[1])
