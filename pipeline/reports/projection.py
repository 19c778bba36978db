"""Projects some embeddings onto their first two principal components, for the reports' scatter plot."""

from typing import NamedTuple

import numpy as np

from partitioning.formats.graph import NodeSet

PROJECTED_NODES = 1500


class Projection(NamedTuple):
    """The points of a scatter plot, each with its node's label as text."""

    points: np.ndarray  # [nodes, 2]
    labels: list[str | None]


def project(node_set: NodeSet, nodes: np.ndarray, vectors: np.ndarray) -> Projection:
    """Returns the projection of the `vectors` of some sorted nodes. A node with several labels shows its first."""
    centred = np.nan_to_num(vectors, posinf=0, neginf=0).astype(np.float64)
    centred = np.pad(centred - centred.mean(0), (0, 1))  # so that there are always two directions
    directions = np.linalg.svd(centred, full_matrices=False)[2][:2].T
    labels = node_set.take(nodes, "label").to_pylist() if node_set.label_type else [None] * len(nodes)
    if node_set.label_type == "double":
        labels = _quartiles(labels)
    firsts = [next(iter(label), None) if isinstance(label, list) else label for label in labels]
    return Projection(centred[:-1] @ directions, [None if label is None else str(label) for label in firsts])


def _quartiles(numbers: list[float | None]) -> list[str | None]:
    """Returns the name of each number's quartile."""
    known = [number for number in numbers if number is not None]
    if not known:
        return [None] * len(numbers)
    bounds = np.quantile(known, [0.25, 0.5, 0.75])
    names = [f"quarter 1, below {bounds[0]:.3g}"]
    names += [f"quarter {quarter}, from {bound:.3g}" for quarter, bound in enumerate(bounds, 2)]
    return [None if number is None else names[np.searchsorted(bounds, number, "right")] for number in numbers]
