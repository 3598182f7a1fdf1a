"""What the translators of other projects' configs share."""

from collections.abc import Collection

from ._reading import Section, convert, fail, folded

_WITHOUT_EFFECT = ("fused", "foreach", "capturable")  # they choose torch's kernels, not results


def torch_arguments(given: Section) -> Section:
    """A torch optimizer's arguments, without those that only choose an implementation."""
    kept = {key: value for key, value in given.items() if key not in _WITHOUT_EFFECT}
    if not convert(bool, kept.get("differentiable", False), "differentiable"):
        kept.pop("differentiable", None)
    return kept


def check_torch_class(name: object, where: str) -> None:
    """Refuse a torch class whose namesake among the chains is another algorithm."""
    if folded(name) == "lbfgs":
        raise fail(
            where, "LBFGS makes many iterations a step. Build functorch_optim.optim.LBFGS yourself."
        )


def only(given: Section, known: Collection[str], project: str, where: str) -> Section:
    """Refuse a key that the project ignores in silence. Whoever wrote it expects an effect."""
    ignored = [key for key in given if key not in known]
    if ignored:
        raise fail(
            where,
            f"{project} ignores {', '.join(map(repr, ignored))}. Remove that, which changes no "
            f"result, or correct its spelling. It reads: {', '.join(known)}.",
        )
    return given
