"""Telling a network's hidden matrices from its other parameters, by type, name and shape."""

from dataclasses import dataclass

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


def _named(leaves: Leaves, names: frozenset[str]) -> Members:
    return frozenset([i for i, known in enumerate(leaves.aliases) if not names.isdisjoint(known)])


@dataclass(frozen=True, kw_only=True)
class fused_experts(Selector):
    """Select the parameters that hold one matrix for each expert, along their first axis.

    They have three axes, and `experts` or `moe` in their names, as in transformers. If the model is
    known, a convolution's kernel never counts. This is the default of `stacks=` in the matrix
    optimizers. There it raises for a parameter that could be either a stack or a kernel.

    Args:
        trust_names: Go by the names alone, and never raise.

    Examples:
        >>> tx = fo.muon(stacks=fo.fused_experts() | fo.glob("*.heads"))
    """

    trust_names: bool = False

    def _select(self, leaves: Leaves) -> Members:
        if not (with_three_axes := _with_ndim(leaves, 3)):
            return with_three_axes
        named = without(matching(_EXPERTS, leaves), matching(_OF_ONE_EXPERT, leaves))
        return without(both(with_three_axes, named), self._convolutions(leaves))

    def _convolutions(self, leaves: Leaves) -> Members:
        if self.trust_names or leaves.layers is None:
            return frozenset()
        return _named(leaves, leaves.layers().convolutions)

    def _refuse_doubts(self, leaves: Leaves, among: Members) -> None:
        if self.trust_names or not (candidates := both(among, _with_ndim(leaves, 3))):
            return
        candidates = without(candidates, self._convolutions(leaves))
        candidates = without(candidates, matching("(?i)conv", leaves))
        stacks = self._select(leaves)
        if doubtful := [i for i in sorted(candidates) if _is_doubtful(leaves, i, i in stacks)]:
            by_model = "" if leaves.layers else " Given the model, an optimizer knows its kernels."
            raise ValueError(
                f"{listing([leaves.names[i] for i in doubtful])} could be a stack of matrices, "
                "such as experts, or a convolution's kernel. Select the stacks with "
                f"stacks=fo.glob(...), or pass stacks=False if there are none.{by_model}"
            )


def _tied_to(leaves: Leaves, embeddings: Members) -> list[int]:
    """The heads that are an embedding under another name, in one leaf or in a second."""
    tied = [i for i in embeddings if len(leaves.aliases[i]) > 1]
    for i in embeddings:
        tied += [j for j, x in enumerate(leaves.tensors) if x is leaves.tensors[i] and j != i]
    return tied


def _is_doubtful(leaves: Leaves, leaf: int, is_named_as_experts: bool) -> bool:
    """For a parameter with three axes that is not known to be a convolution's."""
    count, *sides = leaves.tensors[leaf].shape
    if leaves.layers is not None:
        return not is_named_as_experts and min(count, *sides) > 1
    if is_named_as_experts:
        return leaves.names[leaf].endswith(".weight") and sides[-1] < _LONG_AXIS
    return count > 1 and min(sides) >= _LONG_AXIS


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

    It leaves out the embeddings and the head. It knows an embedding by its module's type, if the
    model is known, and both by their usual names, such as `wte`, `embed_tokens`, `lm_head` and
    `classifier`. It raises an error if it cannot tell where one of the two is. A tied weight is
    left out if any of its names says so. `fo.describe` shows the result.

    Args:
        embeddings: The embeddings, if they have other names. False says that there are none.
        head: The same for the output layer.
        others: What else to leave out. By default that is the routers of experts, Mamba's `A_log`,
            biases and the weights of norms, and vectors with extra axes of length 1.
        trust_names: Go by the names alone, and raise only if they show neither of the two.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
        >>> hidden = fo.hidden_matrices(embeddings=fo.instance_of(model, torch.nn.Embedding))
    """

    embeddings: Mask | None = None
    head: Mask | None = None
    others: Mask | None = None
    trust_names: bool = False

    def __post_init__(self) -> None:
        for name in ("embeddings", "head", "others"):
            if (mask := getattr(self, name)) is not None:
                check_mask(f"hidden_matrices: {name}", mask)

    def _select(self, leaves: Leaves) -> Members:
        matrices = min_ndim(2)._select(leaves)
        embeddings = both(matrices, self._embeddings(leaves))
        head = both(matrices, select(_HEAD if self.head is None else self.head, leaves))
        if self.head is None:
            head = frozenset([*head, *_tied_to(leaves, embeddings)])
        hidden = without(without(matrices, embeddings), head)
        if hidden and not leaves.partial:
            self._check_found(leaves, embeddings, head, hidden)
        others = usual_others(leaves) if self.others is None else select(self.others, leaves)
        return without(hidden, others)

    def _embeddings(self, leaves: Leaves) -> Members:
        if self.embeddings is not None:
            return select(self.embeddings, leaves)
        by_name = select(_EMBEDDINGS, leaves)
        if self.trust_names or leaves.layers is None:
            return by_name
        return frozenset([*by_name, *_named(leaves, leaves.layers().embeddings)])

    def _check_found(
        self, leaves: Leaves, embeddings: Members, head: Members, hidden: Members
    ) -> None:
        has_embeddings = self.embeddings is not None or bool(embeddings)
        has_head = self.head is not None or bool(head)
        if self.trust_names and (has_embeddings or has_head):
            return
        if not has_head:
            raise ValueError(
                "No parameter is named like a head, so the hidden matrices are unknown. Pass "
                f"head=fo.glob(...), such as for {leaves.names[max(hidden)]!r}, or head=False if "
                "there is none, or if it is tied to the embedding."
            )
        if not has_embeddings and leaves.layers is None:
            raise ValueError(
                "No parameter is named like an embedding, so the hidden matrices are unknown. Pass "
                "embeddings=fo.glob(...), or embeddings=False if there is none. Given the model, "
                "an optimizer knows its embeddings."
            )
