"""The page /docs: the endpoints, their fields, and the tables and columns of the graph that is served."""

import html
import json
from typing import Any

from partitioning.construct.frames import frame_label
from partitioning.construct.linked_rows import own_columns, table_names
from pipeline.serving.served import ServedGraph

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem }
pre { background: #f3f4f6; padding: .75rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""


def docs_page(openapi: dict[str, Any], served: ServedGraph) -> str:
    """Returns one page of HTML that loads nothing else."""
    schema = served.spec.graph.manifest
    parts = ["<h1>sagepipe</h1>", "<p>Try this body with POST /v1/predict:</p>"]
    example: dict[str, Any] = {"ids": [served.example_id()]}
    if schema.timeline and served.spec.at is not None:
        example["at"] = schema.timeline.show(served.spec.at)
    parts.append(f"<pre>{html.escape(json.dumps(example))}</pre>")
    if "at" in example:
        parts.append("<p>Only rows before <code>at</code> count. Without it, the answer is for now.</p>")
    parts.append("<h2>Rows that a request may bring</h2>")
    for field, names in zip(("nodes", "edges"), table_names(schema), strict=True):
        columns = {
            frame_label(schema, field, name): ", ".join(own_columns(schema, name, field == "nodes")) for name in names
        }
        parts.append(_definitions(columns))
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            parts.append(f"<h2>{method.upper()} {path}</h2><p>{html.escape(operation['summary'])}.</p>")
            if "requestBody" in operation:
                fields = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
                parts.append(_definitions({name: field["description"] for name, field in fields.items()}))
    parts.append('<p>Programs can read <a href="openapi.json">openapi.json</a>.</p>')
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>sagepipe</title>'
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>{"".join(parts)}</html>'


def _definitions(meanings: dict[str, str]) -> str:
    items = [
        f"<dt><code>{html.escape(name)}</code></dt><dd>{html.escape(text)}</dd>" for name, text in meanings.items()
    ]
    return f"<dl>{''.join(items)}</dl>"
