"""What a user should look at when a night's check has failed."""

from partitioning.formats.findings import Check
from pipeline.nights.findings import STALE

_OF_EDGES = "Check that the edge table is complete, and that its two columns are neither swapped nor sorted separately"
_OF_INPUTS = "Compare tonight's tables with the last night's, starting at the nodes that its report lists"
_ADVICE = {
    "not_once": "Run it again with --overwrite",
    "not_finite": "Look for infinite or huge feature values",
    "spread": "Check that the features still differ between nodes",
    "node_change": "Check that the export of the nodes is complete",
    "edge_change": "Check that the export of the edges is complete",
    "feature_shift": "Check that column's units and its export, or train on tonight's graph with --init-from",
    "edge_feature_shift": "Check that column's units and its export, or train a new model on tonight's graph",
    "model_drift": "Check that --model is the one you meant, or train it with --init-from the previous model",
    "missing_days": (
        "Check that the export has run, that its new rows have their ids, and that the day was not a holiday. If the "
        "export is always some days late, give that number as --max-missing-days"
    ),
    STALE: "Check that the export has run. If it may stay unchanged for some days, give that number as --max-missing-days",
    "new_rows_change": "Check that the export has all rows of that day, and each only once",
    "new_rows_shift": "Check the new rows in the export",
    "new_nodes_shift": "Check the new rows in the export",
    "column_change": "Check that column's export, and that it is joined to the right ids",
    "meaning": (
        "Check --model. To keep the meaning of `score`, train with --init-from the previous model, or with "
        "--positive-class"
    ),
    "edge_turnover": _OF_EDGES,
    "degree_change": _OF_EDGES,
    "likeness_change": _OF_EDGES,
}


def advice(checks: dict[str, Check]) -> str:
    """Says what to look at, for the checks that have failed."""
    failed = [key.split()[0] for key, check in checks.items() if not check["passed"]]
    found = [_ADVICE[name] for name in failed if name in _ADVICE]
    return " ".join(f"{sentence}." for sentence in dict.fromkeys(found) or [_OF_INPUTS])
