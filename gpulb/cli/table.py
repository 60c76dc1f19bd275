"""Aligned columns: styled and fitted on a terminal, plain and whole anywhere else."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

UNKNOWN = "-"
_GAP = "  "


class Column(NamedTuple):
    title: str
    cells: Sequence[str | Text]
    is_number: bool = False
    spare: int = 0  # A terminal may leave it out if this is above 0, the highest first.


def open_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)


def printable(text: object) -> str:
    """Engines and agents choose some of these words, and must not drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def styled(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def lay_out(columns: Iterable[Column], width: int | None = None) -> list[Text]:
    """Given a `width`, spare columns go if they say nothing, and then until the rest fit."""
    shown = [
        (column, [Text(column.title, "bold"), *map(_as_text, column.cells)])
        for column in columns
        if width is None or not column.spare or any(cell != UNKNOWN for cell in column.cells)
    ]
    sized = [(column, cells, max(cell.cell_len for cell in cells)) for column, cells in shown]
    while width is not None and sum(size + len(_GAP) for *_, size in sized) - len(_GAP) > width:
        sparest = max(sized, key=lambda entry: entry[0].spare)
        if not sparest[0].spare:
            break
        sized.remove(sparest)
    for column, cells, size in sized:
        for cell in cells:
            cell.align("right" if column.is_number else "left", size)
    lines = [Text(_GAP).join(row) for row in zip(*(cells for _, cells, _ in sized), strict=True)]
    for line in lines:
        line.rstrip()
    return lines


def _as_text(cell: str | Text) -> Text:
    return cell.copy() if isinstance(cell, Text) else styled(cell)
