"""What a night's checks are called in its report, and what a user should look at when one has failed."""

from partitioning.formats.findings import Check
from pipeline.nights.findings import STALE

CHECK_NAMES = {
    "not_once": "Missing or duplicated nodes",
    "not_finite": "Embeddings with invalid numbers",
    "spread": "Variety of the embeddings",
    "node_change": "Change in the number of nodes",
    "edge_change": "Change in the number of edges",
    "feature_shift": "Node features unlike those in training",
    "edge_feature_shift": "Edge features unlike those in training",
    "drift": "Movement of the embeddings",
    "model_drift": "Movement of the embeddings under a new model",
    "missing_days": "Days without new rows",
    STALE: "Days with an unchanged export",
    "new_rows_change": "Unusual number of rows in a day",
    "new_rows_shift": "Unusual values in new rows",
    "new_nodes_shift": "Unusual values in new nodes",
    "column_change": "Changed values for the same ids",
    "meaning": "Change in what the predictions mean",
    "edge_turnover": "Edges replaced by others",
    "degree_change": "Change in the nodes' numbers of edges",
    "likeness_change": "Change in how alike neighbours are",
    "score_shift": "Change in the spread of the scores",
    "flagged_change": "Change in the share that is flagged",
}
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
    STALE: (
        "Check that the export has run. If it may stay unchanged for some days, give that number as --max-missing-days"
    ),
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
