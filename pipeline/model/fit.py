"""Whether a model can be used on a graph, from their manifests alone."""

from typing import Any

from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.storage import Folder


def check_fit(graph: Graph, folder: Folder, model: dict[str, Any]) -> None:
    found, wanted = _reading(graph.manifest), _reading(model)
    differences = [
        f"the graph has {found[flag]}, and the model was trained with {wanted[flag]} ({flag})"
        for flag in found
        if found[flag].casefold() != wanted[flag].casefold()
    ]
    if differences:
        raise InputError(
            f"The model {folder} does not fit the graph {graph.folder}: {'; '.join(differences)}. "
            "Partition the tables as the model's were, or train a model on this graph."
        )


def _reading(manifest: dict[str, Any]) -> dict[str, str]:
    tables, widths = manifest["tables"], manifest["feature_widths"]
    columns = ", ".join(f"{name}[{width}]" for name, width in zip(tables["feature_columns"], widths, strict=True))
    return {
        "--feature-columns": f"{sum(widths)} features from {columns}" if widths else "no features",
        "--directed": "directed edges" if tables["directed"] else "undirected edges",
        "--weight-column": f"weights from '{tables['weight_column']}'" if tables["weight_column"] else "no weights",
    }
