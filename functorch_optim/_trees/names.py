"""Parameter names that stay the same however a model is wrapped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._compat.torch_private import WRAPPER_SEGMENTS

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def walk(module: nn.Module) -> Iterator[tuple[str, str, nn.Module, nn.Parameter]]:
    """Every alias of every parameter: its raw name, its clean name, its owner and itself."""
    prefixes: dict[str, tuple[str, nn.Module]] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        prefix = ""
        if path:
            parent_path, _, segment = path.rpartition(".")
            prefix, parent = prefixes[parent_path]
            if not _is_wrapping(parent, segment):
                prefix += segment + "."
        prefixes[path] = prefix, owner
        for name, param in owner.named_parameters(recurse=False, remove_duplicate=False):
            yield f"{path}.{name}" if path else name, prefix + name, owner, param


def names_owned_by(model: nn.Module, types: tuple[type, ...]) -> set[str]:
    """The raw and clean names of the parameters that modules of these types hold themselves."""
    names = set()
    for raw, clean, owner, _ in walk(model):
        owners = [owner]
        if isinstance(owner, ParametrizationList):
            # It keeps `layer.weight` as `layer.parametrizations.weight.original`.
            owners.append(model.get_submodule(".".join(raw.split(".")[:-3])))
        if any(isinstance(each, types) for each in owners):
            names |= {raw, clean}
    return names


class Layers(NamedTuple):
    """The names of the parameters that a module's type tells apart from the linear maps."""

    embeddings: frozenset[str] = frozenset()
    convolutions: frozenset[str] = frozenset()

    def union(self, other: "Layers") -> "Layers":
        return Layers(self.embeddings | other.embeddings, self.convolutions | other.convolutions)


def layers_in(module: nn.Module) -> Layers:
    embeddings = names_owned_by(module, (nn.Embedding, nn.EmbeddingBag))
    return Layers(frozenset(embeddings), frozenset(names_owned_by(module, _CONVOLUTIONS)))


def aliases_in(module: nn.Module | None) -> dict[Tensor, list[str]]:
    """Each parameter's clean names, in the order of `named_parameters`."""
    aliases: dict[Tensor, list[str]] = {}
    for _, name, _, param in walk(module) if module is not None else ():
        aliases.setdefault(param, []).append(name)
    return aliases


class NameFinder:
    """The names of a few parameters at a time, without walking the whole module for each few."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._known: dict[int, list[tuple[str, str]]] = {}  # by identity, to keep none alive

    def of(self, params: Sequence[Tensor]) -> dict[Tensor, list[str]]:
        if self._module is not None and not all(map(self._is_known, params)):
            self._known = {}
            for raw, clean, _, param in walk(self._module):
                self._known.setdefault(id(param), []).append((raw, clean))
        return {
            p: [clean for _, clean in self._known[id(p)]] for p in params if id(p) in self._known
        }

    def _is_known(self, param: Tensor) -> bool:
        assert self._module is not None
        try:
            return self._module.get_parameter(self._known[id(param)][0][0]) is param
        except (KeyError, AttributeError):
            return False


def _is_wrapping(parent: nn.Module, segment: str) -> bool:
    # A model may have a real child called "module", so that one goes by the parent's type.
    parallel = isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return segment in WRAPPER_SEGMENTS or (parallel and segment == "module")


def unwrapped(names: Sequence[str]) -> list[str]:
    """Names without wrapper segments, as far as the names alone can tell."""
    split = [[part for part in name.split(".") if part not in WRAPPER_SEGMENTS] for name in names]
    while split and all(len(parts) > 1 and parts[0] == "module" for parts in split):
        split = [parts[1:] for parts in split]
    return [".".join(parts) for parts in split]
