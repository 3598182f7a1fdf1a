"""What is derived from each selection of parameters that the groups have shown lately.

ZeRO shows an optimizer its parameters in turns, with one call of `step()` for each turn. Planning
anew at each call would cost more than the step.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._engine.engine import Engine
from ..groups.params import ParamGroup, Selection, selection_of
from ..groups.reader import GroupReader
from .binding import Binding

_MOST_VIEWS = 256


@dataclasses.dataclass(eq=False)
class View:
    """The plan for one selection of parameters. Its first step adds the engine and the binding."""

    reader: GroupReader
    engine: Engine | None = None
    binding: Binding | None = None

    def take_over(self, tree: dict[str, Any]) -> None:
        """Go on from the tree's scalars, and leave their tensors to the view of the last turn."""
        mine = {} if self.engine is None else self.engine.storage.scalars
        for key, value in tree.items():
            if isinstance(value, Tensor):
                tree[key] = mine[key].copy_(value) if key in mine else value.clone()


class Views:
    """Views that have no parameter in common, so that no two engines step the same state."""

    def __init__(self) -> None:
        self.latest: View | None = None
        self._by_selection: dict[Selection, View] = {}

    def clear(self) -> None:
        self.latest = None
        self._by_selection = {}

    def find(self, groups: Sequence[ParamGroup]) -> View | None:
        """The view for these groups, with their present values, if there is one."""
        selection = selection_of(groups)
        view = self.latest
        if view is None or view.reader.selection != selection:
            view = self._by_selection.get(selection)
        if view is None or not view.reader.refresh(groups):
            return None
        self.latest = view
        return view

    def add(self, reader: GroupReader, with_state: set[int]) -> View:
        """Keep the other views whose parameters are hidden: they still have state, by `id`."""
        shown = set(reader.selection[1])
        kept = {}
        for selection, view in self._by_selection.items():
            _, ids = selection
            if shown.isdisjoint(ids) and not with_state.isdisjoint(ids):
                kept[selection] = view
        if len(kept) >= _MOST_VIEWS:
            # Evict the newest, so that a cycle of turns that is too long still mostly hits.
            kept.popitem()
        self.latest = kept[reader.selection] = View(reader)
        self._by_selection = kept
        return self.latest
