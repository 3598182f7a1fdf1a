"""A table of what a chain does to each parameter."""

import html
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._trees.structure import flatten
from .plan import Plan

_MOST_LINES = 60
_HEADER = ("name", "shape", "values", "group", "lr", "decay", "stages")


class Row(NamedTuple):
    """One parameter's line in the table."""

    name: str
    shape: tuple[int, ...]
    size: int
    group: str
    lr: str
    decay: str
    stages: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` returns. It prints as text, and shows as a table in a notebook."""

    rows: tuple[Row, ...]
    full: bool
    ways: tuple[str, ...]
    states: tuple[str, ...]
    paths: tuple[tuple[str, ...], ...]  # For each of the `ways`, the lines below it.

    def _stage_lines(self) -> list[str]:
        pairs = zip(self.ways, self.paths, strict=True)
        return [line for way, own in pairs for line in (way, *[f"  {path}" for path in own])]

    def _lines(self) -> list[tuple[str, ...]]:
        """A line for each parameter, or for as few alike as keep the table short."""
        likenesses: list[Callable[[Row], Hashable]] = [
            lambda row: row,
            lambda row: (_starred(row.name), row[1:]),
            lambda row: row[3:],
        ]
        for likeness in likenesses:
            alike: dict[Hashable, list[Row]] = {}
            for row in self.rows:
                alike.setdefault(likeness(row), []).append(row)
            lines = [_line(rows) for rows in alike.values()]
            if self.full or len(lines) <= _MOST_LINES:
                return lines
        half = _MOST_LINES // 2
        gap = (f"... {len(lines) - 2 * half} more lines", *[""] * (len(_HEADER) - 1))
        return [*lines[:half], gap, *lines[-half:]]

    def _totals(self) -> list[str]:
        def total(title: str, rows: Sequence[Row]) -> str:
            tensors = "1 tensor" if len(rows) == 1 else f"{len(rows):,} tensors"
            return f"{title}: {tensors}, {sum(row.size for row in rows):,} values"

        groups = dict.fromkeys(row.group for row in self.rows if row.group != "-")
        subsets = {f"group {g}": [row for row in self.rows if row.group == g] for g in groups}
        subsets = dict(list(subsets.items())[:10])
        subsets["decayed"] = [row for row in self.rows if row.decay not in ("-", "0")]
        subsets["frozen"] = [row for row in self.rows if row.stages == ("frozen",)]
        totals = [total("total", self.rows), *[total(*item) for item in subsets.items() if item[1]]]
        folded = len(self._lines()) < len(self.rows)
        return totals + (["Like rows are folded: pass full=True for all."] if folded else [])

    def __repr__(self) -> str:
        lines = [_HEADER, *self._lines()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, tuple("-" * width for width in widths))
        aligns = [str.rjust if title == "values" else str.ljust for title in _HEADER]
        table = [
            "  ".join(align(cell, w) for align, cell, w in zip(aligns, line, widths, strict=True))
            for line in lines
        ]
        return "\n".join(
            [*map(str.rstrip, table), "", *self._totals(), *self.states, "", *self._stage_lines()]
        )

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            inner = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(row("td", line) for line in self._lines())
        below = [*self._totals(), *self.states], self._stage_lines()
        totals, ways = ("<br>".join(map(html.escape, lines)) for lines in below)
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'  # A $ in a name is not a formula.
            f"<table><thead>{row('th', _HEADER)}</thead><tbody>{body}</tbody></table>"
            f"<p>{totals}</p><p style='white-space:pre-wrap'>{ways}</p></div>"
        )


def _starred(name: str) -> str:
    return re.sub(r"\d+(?=\.|$)", "*", name)


def _line(rows: Sequence[Row]) -> tuple[str, ...]:
    first = rows[0]
    name, shape = first.name, "x".join(map(str, first.shape)) or "scalar"
    if len({_starred(row.name) for row in rows}) > 1:
        name = f"{name} and {len(rows) - 1} more"
    elif len(rows) > 1:
        name = f"{_starred(name)} ({len(rows)})"
    shape = shape if all(row.shape == first.shape for row in rows) else "various"
    size = f"{sum(row.size for row in rows):,}"
    return name, shape, size, first.group, first.lr, first.decay, " > ".join(first.stages)


def _value(plan: Plan, name: str, leaf: int) -> str:
    shown = []
    for stage in [stage for stage in plan.route(leaf) if name in stage.values]:
        if stage.values[name].field.is_option:
            shown.append(str(stage.values[name].of(leaf).given))
            continue
        value = plan.table.value(stage, name, leaf)
        factor = float(value.scaled(1.0))
        if value.scheduled and factor:
            shown.append("schedule" if factor == 1 else f"{factor:.4g} x schedule")
        else:
            shown.append(f"{factor and factor * float(value.given):.4g}")
    return ", ".join(shown) or "-"


def _states(plan: Plan) -> list[str]:
    """For each stage that keeps tensors, their bytes and which of them are compressed."""
    lines, plain = [], plan.first_plain_states([w.detach() for w in plan.leaves.tensors])
    for stage in plan.stages:
        kept = [plan.kept(stage, i) for i in stage.member_leaves()]
        size = sum(s.shape.numel() * s.dtype.itemsize for k in kept for s in k.stored.values())
        if stage.plain is not None:
            held = flatten(plain.get(stage.plain_key)).values
            size = sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))
        if size:
            values = sum(plan.leaves.tensors[i].numel() for i in stage.members)
            line = f"state of {stage.title}{stage.suffix}: {size:,} bytes"
            formats = dict.fromkeys(k.format for k in kept if k.format is not None)
            notes = [
                f"{', '.join(keys)} in {dtype}".replace("torch.", "") for dtype, keys in formats
            ]
            lines.append("; ".join([f"{line}, {size / max(values, 1):.2f} a value", *notes]))
    return lines


def described(plan: Plan, full: bool, ways: Mapping[str, Sequence[str]]) -> Description:
    """`ways` has a line for each stage, with the lines to show below it."""
    rows = []
    for i, (name, param) in enumerate(zip(plan.leaves.names, plan.leaves.tensors, strict=True)):
        stages = ("frozen",) if plan.frozen[i] else tuple(stage.title for stage in plan.route(i))
        lr, decay = _value(plan, "lr", i), _value(plan, "weight_decay", i)
        group = plan.labels[i] or "-"
        rows.append(Row(name, tuple(param.shape), param.numel(), group, lr, decay, stages))
    paths = tuple(map(tuple, ways.values()))
    return Description(tuple(rows), full, tuple(ways), tuple(_states(plan)), paths)
