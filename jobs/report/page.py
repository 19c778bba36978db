"""Builds an HTML page from sections. All text is escaped here, and none of the user's text reaches a figure."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from jobs.common import in_words

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #f4f5f7; max-width: 1150px; margin: auto;
  padding: 16px }
h1 { font-size: 24px; margin: 8px 0 0 } h2 { font-size: 16px; margin: 0 0 6px } p { color: #556; margin: 4px 0 14px }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 14px }
section { background: white; border-radius: 8px; padding: 14px 16px; overflow-x: auto }
section p { margin: 6px 0 0; font-size: 13px } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100% } th { color: #556; font-weight: 500 }
td, th { text-align: right; padding: 4px 8px; border-bottom: 1px solid #e4e6ea }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere }
.key { display: inline-block; margin-right: 12px; font-size: 13px; overflow-wrap: anywhere }
"""


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(in_words(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def legend(colours: Iterable[tuple[str, str]]) -> str:
    return "".join(
        f'<span class="key"><b style="color:{colour}">●</b> {escape(name)}</span>' for name, colour in colours
    )


def section(title: str, content: str, note: str = "") -> str:
    return f"<section><h2>{escape(title)}</h2>{content}<p>{escape(note)}</p></section>"


def page(title: str, lead: str, sections: Iterable[str]) -> bytes:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = f"<h1>{escape(title)}</h1><p>{escape(lead)}</p><main>{''.join(sections)}</main>"
    html = f'<!doctype html><html lang="en"><head>{head}<style>{_STYLE}</style></head><body>{body}</body></html>'
    return html.encode()


def json_lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()
