"""Builds an HTML page from sections. All text is escaped here, and none of the user's text reaches a figure."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, Literal

from jobs.common import in_words

Tone = Literal["good", "neutral", "bad"]

_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1c2430; background: #f4f5f7; max-width: 1100px; margin: auto;
  padding: 16px; overflow-wrap: break-word }
h1 { font-size: 26px; line-height: 1.2; margin: 8px 0 } h2 { font-size: 20px; margin: 26px 0 10px }
h3 { font-size: 17px; margin: 0 0 6px } p { margin: 6px 0 }
.verdict { background: white; border-left: 6px solid #8a94a3; border-radius: 6px; padding: 12px 16px; margin: 14px 0;
  font-size: 18px }
.good { border-color: #1d7a46 } .bad { border-color: #b3261e }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 14px }
section { background: white; border-radius: 8px; padding: 14px 16px; overflow-x: auto; break-inside: avoid }
section.wide { grid-column: 1 / -1 } section > p { color: #4a5466; font-size: 14px }
svg { width: 100%; max-width: 520px; height: auto; display: block; margin: auto }
table { border-collapse: collapse; width: 100%; font-size: 15px; margin-bottom: 8px }
th { color: #4a5466; font-weight: 500; vertical-align: bottom }
td, th { text-align: left; padding: 4px 6px; border-bottom: 1px solid #e4e6ea } td { vertical-align: top }
td.number, th.number { text-align: right; font-variant-numeric: tabular-nums } td.number { white-space: nowrap }
.number + :not(.number) { padding-left: 16px }
.key { display: inline-block; margin-right: 12px; font-size: 14px; overflow-wrap: anywhere }
@media (max-width: 500px) {
  body { padding: 8px } h1 { font-size: 22px } section { padding: 12px 8px } table { font-size: 13px }
  td, th { padding: 4px 3px }
}
@media print {
  body { background: white; font-size: 11pt; padding: 0 } h2 { break-after: avoid } table { font-size: 9pt }
  .cards { grid-template-columns: 1fr 1fr } section { border: 1px solid #d5d8de; overflow: visible; padding: 8px }
  section > p { font-size: 9pt }
}
"""


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A cell is a text, a number, or a list of texts with a line for each. A column of numbers is aligned right."""
    rows = list(rows)
    are_numbers = [all(_is_number(row[column]) for row in rows) for column in range(len(header))]

    def line(tag: str, cells: Sequence[Any]) -> str:
        openings = [f'<{tag} class="number">' if is_number else f"<{tag}>" for is_number in are_numbers]
        parts = [f"{opening}{_cell(cell)}</{tag}>" for opening, cell in zip(openings, cells, strict=True)]
        return f"<tr>{''.join(parts)}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


class Number(str):
    """A number that has been formatted already."""


def _is_number(cell: Any) -> bool:
    return cell is None or isinstance(cell, int | float | Number)


def _cell(cell: Any) -> str:
    if isinstance(cell, list):
        return "<br>".join(map(escape, cell))
    if isinstance(cell, float):
        return number(cell)
    return "" if cell is None else escape(in_words(cell))


def number(value: float) -> str:
    """Formats a score or an amount for a reader who wants no exponents."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"


def legend(colours: Iterable[tuple[str, str]]) -> str:
    return "".join(
        f'<span class="key"><b style="color:{colour}">●</b> {escape(name)}</span>' for name, colour in colours
    )


def section(title: str, content: str, note: str = "", wide: bool = False) -> str:
    opening = '<section class="wide">' if wide else "<section>"
    return f"{opening}<h3>{escape(title)}</h3>{content}<p>{escape(note)}</p></section>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def verdict(text: str, tone: Tone) -> str:
    return f'<p class="verdict {tone}">{escape(text)}</p>'


def cards(sections: Iterable[str], heading: str = "") -> str:
    """Lays sections side by side, as far as the screen allows."""
    title = f"<h2>{escape(heading)}</h2>" if heading else ""
    return f'{title}<div class="cards">{"".join(sections)}</div>'


def page(title: str, parts: Iterable[str]) -> bytes:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = f"<main><h1>{escape(title)}</h1>{''.join(parts)}</main>"
    html = f'<!doctype html><html lang="en"><head>{head}<style>{_STYLE}</style></head><body>{body}</body></html>'
    return html.encode()


def json_lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()
