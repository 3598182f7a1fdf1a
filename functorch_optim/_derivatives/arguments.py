"""The check of `args=`, which the solvers and `unroll` share."""

from typing import Any


def require_arguments(where: str, args: Any) -> None:
    if not isinstance(args, tuple | list):
        raise ValueError(
            f"{where}: args must be a tuple of arguments, but is a {type(args).__name__}. "
            "For one argument, write args=(x,)."
        )
