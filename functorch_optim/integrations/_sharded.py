"""Resuming from a sharded checkpoint in whichever mode it was saved."""

import functools
import os
import pathlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._adapter.groups.params import params_of
from .._adapter.state.evaluation import TRAIN_MODE, TRAIN_PARAMS

Folder = Callable[[], str | os.PathLike[str] | None]


def ask_as_saved(optimizer: torch.optim.Optimizer, folder: Folder, prefix: str) -> RemovableHandle:
    """Until the handle is removed, `state_dict` has training weights if the folder's state has.

    A trainer loads only the keys of that dict, under `prefix`, and fails on any that are not saved.
    """
    return optimizer.register_state_dict_post_hook(functools.partial(_as_saved, folder, prefix))


def _as_saved(
    folder: Folder, prefix: str, optimizer: torch.optim.Optimizer, checkpoint: dict[str, Any]
) -> None:
    path = folder()
    if path is None or TRAIN_MODE not in optimizer.param_groups[0]:
        return
    if not pathlib.Path(path, ".metadata").is_file():
        return
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    keys = FileSystemReader(path).read_metadata().state_dict_metadata
    was_in_eval_mode = any(key.startswith(prefix) and key.endswith(TRAIN_PARAMS) for key in keys)
    for i, param in enumerate(params_of(optimizer.param_groups)):
        entry = checkpoint["state"].get(i, {})
        entry.pop(TRAIN_PARAMS, None)
        if entry and was_in_eval_mode and param.requires_grad:
            entry[TRAIN_PARAMS] = param.detach().clone()
