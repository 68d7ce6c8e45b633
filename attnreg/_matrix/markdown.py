"""The matrix as Markdown. Text from plugins and reports stays text."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from attnreg._matrix.evidence import Evidence
from attnreg._matrix.table import Cell, Matrix
from attnreg._text import printable
from attnreg.kit import RanOn, Report
from attnreg.kit._situations import SITUATIONS, main_kind

T = TypeVar("T")

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")
_INTRODUCTION = """\
# Support matrix

Generated; do not edit. To bring the project's copy up to date:

```sh
attnreg matrix --built-in > docs/support-matrix.md
```

**Support** is what a plugin reports for a typical layer in bfloat16: 32 query heads and 8 KV heads
of 128, or for MLA 16 heads and a latent of 512 + 64. Speculative means 3 draft tokens. **Mode** is
what the default, `FULL_AND_PIECEWISE`, then becomes. For a real model, use `attnreg explain`.

| Evidence | Meaning |
|---|---|
| declared | Only the plugin says so. |
| double only | A case passed against a stand-in for the device. It has not run on that hardware. |
| **verified** | A case passed on that device. The report lists the dtypes and shapes that ran. |
| **FAILED** | A case failed. |

To verify a backend on hardware that you own:

```sh
attnreg check BACKEND --json > docs/verified/BACKEND-DEVICE.json
```"""


def to_markdown(matrix: Matrix) -> str:
    blocks = [_INTRODUCTION, "## Plain decode at a glance", _overview(matrix)]
    for plugin in matrix.plugins:
        blocks += [
            f"## {_text(plugin.name)}",
            f"`{plugin.name}`: {_text(plugin.info.summary)}. "
            f"Layers are of kind `{main_kind(plugin.info)}` unless the situation names another.",
            *_details([cell for cell in matrix.cells if cell.backend == plugin.name], matrix),
        ]
    if matrix.reports:
        blocks += ["## Saved reports", _reports(matrix.reports)]
    if matrix.failures:
        rows = [[_text(each.name), _text(each.cause)] for each in matrix.failures]
        blocks += ["## Plugins that failed to load", _table(["Plugin", "Cause"], rows)]
    return "\n\n".join(blocks)


def _overview(matrix: Matrix) -> str:
    def entry(cell: Cell) -> str:
        if cell.support is None:
            return "no"
        return f"`{cell.support.name}`, {_evidence(cell, matrix)}"

    plain = [cell for cell in matrix.cells if cell.situation == "decode"]
    rows = [
        [_text(cells[0].device), *map(entry, cells)]
        for cells in _grouped(plain, lambda cell: cell.device)
    ]
    return _table(["Device", *(_text(plugin.name) for plugin in matrix.plugins)], rows)


def _details(cells: Sequence[Cell], matrix: Matrix) -> Iterator[str]:
    """One backend's table and notes. Devices that agree share rows, and so do situations."""
    notes = list(dict.fromkeys(note for cell in cells for note in cell.notes))

    def verdict(cell: Cell) -> tuple[str, ...]:
        if cell.support is None:
            return "no", "", ""
        return f"`{cell.support.name}`", f"`{cell.mode}`", _evidence(cell, matrix)

    def situations(alike: Sequence[Cell]) -> str:
        titles = ", ".join(SITUATIONS[cell.situation].title for cell in alike)
        numbers = ", ".join(str(notes.index(note) + 1) for note in alike[0].notes)
        return f"{'any' if len(alike) * len(devices) == len(cells) else titles} ({numbers})"

    def lines(own: Sequence[Cell]) -> tuple[tuple[str, ...], ...]:
        return tuple(
            ("; ".join(map(situations, _grouped(line, lambda c: c.notes))), *verdict(line[0]))
            for line in _grouped(own, verdict)
        )

    devices, rows = _grouped(cells, lambda cell: cell.device), []
    for alike in _grouped(devices, lines):
        names = ", ".join(_text(own[0].device) for own in alike)
        rows += [[names, *line] for line in lines(alike[0])]
    yield _table(["Device", "Situation (note)", "Support", "Mode", "Evidence"], rows)
    yield "\n".join(f"- ({number}) {_text(note)}" for number, note in enumerate(notes, 1))


def _evidence(cell: Cell, matrix: Matrix) -> str:
    if cell.evidence is Evidence.VERIFIED:
        ways = {matrix.reports[name].ran_on for name in cell.reports}
        return f"**verified** ({next(way for way in RanOn if way in ways)})"
    words = {Evidence.DOUBLE: "double only", Evidence.FAILED: "**FAILED**"}
    return words.get(cell.evidence or Evidence.DECLARED, "declared")


def _reports(reports: Mapping[str, Report]) -> str:
    rows = []
    for name, report in reports.items():
        versions = (f"{key} {value or 'not installed'}" for key, value in report.libraries.items())
        row = [name, report.backend, report.device.name, report.ran_on]
        rows.append([*map(_text, [*row, ", ".join(versions), report.tally])])
    return _table(["File", "Backend", "Device", "Ran on", "Versions", "Cases"], rows)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))
