"""Writes a draft as YAML, with a comment on each guess. Names from the user's tables stay text, whatever they hold."""

import math
import re
from typing import Any

import yaml

from partitioning.schema.draft.drafting import Draft, DraftEntry
from partitioning.schema.draft.profiles import words_of
from partitioning.tables.checks import PEOPLE

_PLAIN = re.compile(r"[A-Za-z_/][A-Za-z0-9_./-]*")
_HEAD = "# A draft by `sagepipe schema`. Each comment gives the reason for a guess. Check them before you train."


def as_yaml(draft: Draft) -> str:
    lines = [_HEAD, "tables:"]
    for name, entry in draft.entries.items():
        lines += [f"  {_scalar(name)}:", *(f"    {line}" for line in _entry_lines(entry))]
    lines += [f"  {_comment(f'Left out: {name}. {reason}')}" for name, reason in draft.skipped.items()]
    return "\n".join([*lines, *_example_question(draft), ""])


def _entry_lines(entry: DraftEntry) -> list[str]:
    def commented(line: str, *key: str) -> str:
        return f"{line}  {_comment(entry.reasons[key])}" if key in entry.reasons else line

    lines = []
    for key, value in entry.values.items():
        if isinstance(value, dict):
            lines += [
                f"{key}:",
                *(commented(f"  {_scalar(name)}: {_scalar(value[name])}", key, name) for name in value),
            ]
        elif isinstance(value, list):
            lines += [f"{key}:", *(commented(f"  - {_scalar(name)}", key, name) for name in value)]
        else:
            lines.append(commented(f"{key}: {_scalar(value)}", key))
    return lines + [_comment(f"Left out: {name}: {reason}") for name, reason in entry.left_out.items()]


def _example_question(draft: Draft) -> list[str]:
    for name, entry in draft.entries.items():
        if "time-column" in entry.values and "references" in entry.values:
            targets = list(entry.values["references"].values())
            entity = min(targets, key=lambda target: _unlike_an_entity(target, draft.entries[target]))
            keys = f"entity: {entity}, events: {name}, label: count(*) = 0, horizon: 30 days, active: 90 days"
            return ["# questions:", f"#   churn: {{{keys}}}"]
    return []


def _unlike_an_entity(name: str, entry: DraftEntry) -> tuple[bool, bool]:
    return not PEOPLE.intersection(words_of(name)), "references" in entry.values


def _scalar(value: Any) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()


def _comment(text: str) -> str:
    """A line break in a column's name would end the comment."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)
