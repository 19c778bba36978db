"""--dry-run: a command's plan as its result. Nothing here writes."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jobs.common import Result
from partitioning.io import Folder, Settings, log, redacted, setting

if TYPE_CHECKING:
    from partitioning.formats.graph import Graph
    from pipeline.config.origins import Origin
    from pipeline.config.resources import Decision


class DryRunSettings(Settings):
    dry_run: bool = setting(
        "Print what would be done and where each setting came from, and write nothing.", default=False
    )


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


def plan_result(
    *,
    out: Folder,
    outputs: Mapping[str, str],
    graph: "Graph",
    settings: Mapping[str, tuple[Any, "Origin"]],
    decisions: Mapping[str, "Decision"],
    warnings: list[str],
    after_partition: list[str],
) -> Result:
    """Returns the result of a dry run, as plain JSON values.

    Args:
        out: The command's output.
        outputs: For the URL of each folder that the command would write, what would become of it.
        graph: The graph, or its outline.
        settings: Each setting's value and origin, by name.
        decisions: What follows from those, by name.
        warnings: What the command would warn of.
        after_partition: What cannot be known yet, because there is no graph.
    """
    shown = {name: pair for name, pair in settings.items() if name != "dry_run"}
    return {
        "dry_run": True,
        "path": out.url,
        "outputs": {redacted(url): state for url, state in outputs.items()},
        "graph": {"nodes": graph.manifest.nodes, "edges": graph.manifest.edges, "estimated": bool(after_partition)},
        "settings": {name: {"value": _plain(value), "origin": str(origin)} for name, (value, origin) in shown.items()},
        **{name: decision._asdict() for name, decision in decisions.items()},
        "warnings": warnings,
        "after_partition": after_partition,
    }


def _plain(value: Any) -> Any:
    """Returns a setting as JSON would hold it, without the secrets of any URL."""
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return json.loads(json.dumps(value))
