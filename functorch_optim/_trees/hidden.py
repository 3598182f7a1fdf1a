"""Telling a network's hidden matrices from its other parameters, by their names and shapes."""

import warnings
from dataclasses import dataclass

import torch

from .leaves import Leaves, Members
from .messages import listing
from .selectors import Mask, Selector, both, check_mask, matching, min_ndim, regex, select, without

# What transformers, timm, torchvision and the common small GPTs call them.
_EMBEDDINGS = regex(
    r"(?i)(^|[._])(emb|embed|embeds|embedder|embeddings?|wte|wpe|(cls|class|mask|dist|reg)_tokens?)"
    r"([._]|$)|(^|\.)shared\.weight$|relative_(attention|position)_bias",
    optional=True,
)
_HEAD = regex(
    r"(?i)^((model|module|net)\.)?(heads?|classifier|fc|output|out|score|qa_outputs|unembed)(\.|$)"
    r"|(^|\.)(lm_head|cls\.predictions\.decoder)\.",
    optional=True,
)
_EXPERTS = r"(?i)(^|[._])(experts?|moe)([._]|$)"
_OF_ONE_EXPERT = r"(?i)conv|experts?[._]\d"
_ROUTERS_AND_TABLES = r"(^|\.)router\.|(^|\.)A_log$|(^|[._])bias$|(?i:norm)\d*\.weight$"
_GATES = r"(^|\.)(gate|wg|router_gate|shared_expert_gate)\.weight$"
_LONG_AXIS = 8  # A convolution's kernel is rarely as long as this.


def _with_ndim(leaves: Leaves, ndim: int) -> Members:
    return frozenset([i for i, tensor in enumerate(leaves.tensors) if tensor.ndim == ndim])


@dataclass(frozen=True)
class fused_experts(Selector):
    """Select the parameters that hold one matrix for each expert, along their first axis.

    They have three axes, and `experts` or `moe` in their names, as in transformers. This is the
    default of `stacks=` in Muon, SOAP and GaLore. There it warns of a parameter that could be
    either such a stack or a convolution's kernel.

    Examples:
        >>> tx = fo.muon(stacks=fo.fused_experts() | fo.glob("*.heads"))
    """

    def _select(self, leaves: Leaves) -> Members:
        if not (with_three_axes := _with_ndim(leaves, 3)):
            return with_three_axes
        named = without(matching(_EXPERTS, leaves), matching(_OF_ONE_EXPERT, leaves))
        return both(with_three_axes, named)

    def _warn_of_doubts(self, leaves: Leaves, among: Members) -> None:
        if torch.compiler.is_compiling():
            return
        rest = without(both(among, _with_ndim(leaves, 3)), self._select(leaves))
        rest = without(rest, matching("(?i)conv", leaves)) if rest else rest
        shapes = {leaves.names[i]: leaves.tensors[i].shape for i in sorted(rest)}
        if names := [
            n for n, shape in shapes.items() if shape[0] > 1 and min(shape[1:]) >= _LONG_AXIS
        ]:
            warnings.warn(
                f"{listing(names)} could be a stack of matrices, such as experts, and is taken for "
                "a convolution's kernel. Select the stacks with stacks=fo.glob(...), or pass "
                "stacks=False if there are none.",
                stacklevel=2,
            )


def usual_others(leaves: Leaves) -> Members:
    """Routers, and what has several axes but is no linear map, such as the experts' biases."""
    gates = without(matching(_GATES, leaves), matching(r"experts?\.", leaves))
    others = list(matching(_ROUTERS_AND_TABLES, leaves))
    experts = [leaves.names[i] for i in matching(_EXPERTS, leaves)] if gates else []
    owners = [name.partition("experts.")[0] for name in experts if "experts." in name]
    for i, tensor in enumerate(leaves.tensors):
        if i in gates and tensor.ndim == 2:  # The gate of a dense MLP is at least as tall as wide.
            owner = leaves.names[i].removesuffix("gate.weight")
            others += [i] if tensor.shape[0] < tensor.shape[1] or owner in owners else []
        elif tensor.ndim > 2 and len([size for size in tensor.shape if size > 1]) < 2:
            others.append(i)
    return frozenset(others)


@dataclass(frozen=True, kw_only=True)
class hidden_matrices(Selector):
    """Select the hidden layers' matrices and convolution kernels.

    It leaves out the embeddings and the head. By default it knows those two by their usual names,
    such as `wte`, `embed_tokens`, `lm_head` and `classifier`, and raises an error if it finds
    neither. A tied weight is left out if any of its names says so. `fo.describe` shows the result.

    Args:
        embeddings: The embeddings, if they have other names. False says that there are none.
        head: The same for the output layer.
        others: What else to leave out. By default that is the routers of experts, Mamba's `A_log`,
            biases and the weights of norms, and vectors with extra axes of length 1.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
        >>> hidden = fo.hidden_matrices(embeddings=fo.instance_of(model, torch.nn.Embedding))
    """

    embeddings: Mask | None = None
    head: Mask | None = None
    others: Mask | None = None

    def __post_init__(self) -> None:
        for name in ("embeddings", "head", "others"):
            if (mask := getattr(self, name)) is not None:
                check_mask(f"hidden_matrices: {name}", mask)

    def _select(self, leaves: Leaves) -> Members:
        matrices = hidden = min_ndim(2)._select(leaves)
        for given, usual in ((self.embeddings, _EMBEDDINGS), (self.head, _HEAD)):
            hidden = without(hidden, select(usual if given is None else given, leaves))
        guessed = self.embeddings is None and self.head is None and not leaves.partial
        if guessed and matrices and len(hidden) == len(matrices):
            raise ValueError(
                "No parameter is named like an embedding or a head, so the hidden matrices are "
                f"unknown. Pass head=fo.glob(...), such as for {leaves.names[max(matrices)]!r}, "
                "and embeddings=. False says that there is none."
            )
        others = usual_others(leaves) if self.others is None else select(self.others, leaves)
        return without(hidden, others)
