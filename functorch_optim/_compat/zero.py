"""Noticing `ZeroRedundancyOptimizer`, which tells the optimizer that it builds nothing of itself.

Only the call stack shows it. Without this, a global norm would silently be local to a rank.
"""

import inspect


def called_by_zero() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.distributed.optim.zero_redundancy_optimizer":
            return True
        frame = frame.f_back
    return False
