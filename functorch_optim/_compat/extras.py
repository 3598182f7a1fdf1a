"""Optional dependencies."""

import importlib.util


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This part of functorch_optim needs {package}. Install the extra {extra!r}: "
                f"functorch-optim[{extra}].",
                name=package,
            )
