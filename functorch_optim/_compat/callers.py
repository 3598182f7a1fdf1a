"""Noticing the tools that need special treatment, and that say nothing of themselves.

Only the call stack shows them.
"""

import inspect


def called_by_zero() -> bool:
    """Under `ZeroRedundancyOptimizer`, a global norm would silently be local to a rank."""
    return _called_by("torch.distributed.optim.zero_redundancy_optimizer")


def called_by_distributed_checkpoint() -> bool:
    """It loads the keys that the optimizer shows, and fails on any that the checkpoint lacks.

    So it must be shown exactly the keys that every release has shown it.
    """
    return _called_by("torch.distributed.checkpoint.state_dict")


def called_by_hydra() -> bool:
    return _called_by("hydra._internal.instantiate._instantiate2")


def _called_by(module: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            return True
        frame = frame.f_back
    return False
