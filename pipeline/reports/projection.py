"""Projects some embeddings onto their first two principal components, for the reports' scatter plot."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import NodeSet

PROJECTED_NODES = 1500


class Projection(NamedTuple):
    """The points of a scatter plot, each with the name of its colour."""

    points: np.ndarray  # [nodes, 2]
    labels: list[str | None]
    coloured_by: str


def project(vectors: np.ndarray, columns: Mapping[str, Any]) -> Projection | None:
    """Returns the projection of some vectors, or None if there is nothing to colour it by.

    `columns` may have the nodes' "label", "score" and "prediction". A node with several classes shows its first.
    """
    for name in ("label", "score", "prediction"):
        values = pa.array(columns[name]).to_pylist() if name in columns else []
        if any(value is not None for value in values):
            break
    else:
        return None
    centred = np.nan_to_num(vectors, posinf=0, neginf=0).astype(np.float64)
    centred = np.pad(centred - centred.mean(0), (0, 1))  # so that there are always two directions
    directions = np.linalg.svd(centred, full_matrices=False)[2][:2].T
    if any(isinstance(value, float) for value in values):
        values = _quartiles(values)
    firsts = [next(iter(value), None) if isinstance(value, list) else value for value in values]
    return Projection(centred[:-1] @ directions, [None if value is None else str(value) for value in firsts], name)


def label_column(node_set: NodeSet, nodes: np.ndarray) -> dict[str, pa.Array]:
    """Returns the "label" of some sorted nodes, if they have that column."""
    return {"label": node_set.take(nodes, "label").combine_chunks()} if node_set.label_type else {}


def _quartiles(numbers: list[float | None]) -> list[str | None]:
    """Returns the name of each number's quartile."""
    known = [number for number in numbers if number is not None]
    if not known:
        return [None] * len(numbers)
    bounds = np.quantile(known, [0.25, 0.5, 0.75])
    names = [f"quartile 1, below {bounds[0]:.3g}"]
    names += [f"quartile {quartile}, from {bound:.3g}" for quartile, bound in enumerate(bounds, 2)]
    return [None if number is None else names[np.searchsorted(bounds, number, "right")] for number in numbers]
