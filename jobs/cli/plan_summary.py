"""Formats the result of --dry-run for a person to read."""

from typing import Any

from jobs.common import Result, in_words
from jobs.common.flags import as_flags

_WIDTH = 120
_LABEL_WIDTH = 18
_OUTPUT_STATES = {
    "new": "would be written",
    "resumed": "would be resumed",
    "finished": "is finished, and would be kept",
    "replaced": "would be replaced",
    "copied": "would be a copy of the last night, since nothing has changed",
    "backfill": "would be written, as a backfill",
    "present": "is there, and would be kept if its inputs and settings are the same, or else refused",
    "removed": "would be DELETED by --keep, if the night is published",
}
_MOST_LISTED = 8  # of a setting's values, such as the ids of --only


def format_plan(plan: Result) -> str:
    graph = plan["graph"]
    about = "roughly " if graph["estimated"] else ""
    lines = ["The plan. Nothing was written."]
    lines += _wrapped("graph", f"{about}{graph['nodes']:,} nodes and {graph['edges']:,} edges".split())
    for name, decision in plan.items():
        if isinstance(decision, dict) and "reason" in decision:
            label = name.removesuffix("_gb").replace("_", " ")
            lines += _wrapped(label, f"{_value(name, decision['value'])} ({decision['reason']})".split())
    lines += ["", "Settings, by where they came from"]
    for origin, flags in _flags_by_origin(plan["settings"]).items():
        lines += _wrapped(origin, flags)
    lines += _section("Outputs", [f"{url} {_OUTPUT_STATES[state]}" for url, state in plan["outputs"].items()])
    lines += _section("Known only after partitioning", plan["after_partition"])
    lines += _section("Warnings", plan["warnings"])
    return "\n".join(lines)


def _value(name: str, value: Any) -> str:
    if value is None:
        return "not yet known"
    if name == "recipes":
        return "; ".join(f"{recipe}: {as_flags(flags) or 'no other flags'}" for recipe, flags in value.items())
    if name.endswith("_gb"):
        return f"{value:,.1f} GB"
    return in_words(value) if value else "none"


def _flags_by_origin(settings: dict[str, Any]) -> dict[str, list[str]]:
    """The user's own come first, and the built-in ones last. Those that are unset or off by default are left out."""
    by_origin: dict[str, list[str]] = {"flag": [], "config file": []}
    built_in = []
    for name, setting in settings.items():
        value = setting["value"]
        if value is None or value == []:
            continue
        if setting["origin"] != "built-in":
            by_origin.setdefault(setting["origin"], []).append(_as_flag(name, value))
        elif value is not False:
            built_in.append(_as_flag(name, value))
    by_origin["built-in"] = built_in
    return {origin: flags for origin, flags in by_origin.items() if flags}


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, list) and len(value) > _MOST_LISTED:
        value = [*value[:_MOST_LISTED], "..."]
    return as_flags({name: value})


def _wrapped(label: str, words: list[str]) -> list[str]:
    """Returns lines of `words` beside a label. A word may hold blanks, so that no flag is parted from its value."""
    lines = [f"  {label:<{_LABEL_WIDTH}}{words[0]}"]
    for word in words[1:]:
        if len(lines[-1]) + 1 + len(word) > _WIDTH:
            lines.append(f"  {'':<{_LABEL_WIDTH}}{word}")
        else:
            lines[-1] += f" {word}"
    return lines


def _section(title: str, items: list[str]) -> list[str]:
    return ["", title, *(f"  {item}" for item in items)] if items else []
