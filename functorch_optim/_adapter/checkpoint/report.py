"""What a load tells its caller: a report, or an error."""

from typing import NamedTuple

LOOSELY = "To keep what matches, pass strict=False."


class LoadReport(NamedTuple):
    """What `Optimizer.load_state_dict` left out. A key is `exp_avg/head.weight`, or the tree's.

    Args:
        missing_keys: State that begins anew, because the checkpoint has none that fits.
        unexpected_keys: Saved state that was not loaded.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


def damaged(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint is damaged, or of another algorithm: {problem}. Load another, or pass "
        "strict=False to keep what matches."
    )
