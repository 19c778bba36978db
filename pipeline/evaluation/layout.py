"""Some embeddings on a plane, along the two directions in which they differ most."""

from typing import NamedTuple

import numpy as np

from partitioning.graph import Graph

MAP_NODES = 1500


class Map(NamedTuple):
    points: np.ndarray  # [nodes, 2]
    labels: list[str | None]


def map_of(graph: Graph, nodes: np.ndarray, vectors: np.ndarray) -> Map:
    centred = np.nan_to_num(vectors, posinf=0, neginf=0).astype(np.float64)
    centred = np.pad(centred - centred.mean(0), (0, 1))  # so that there are always two directions
    directions = np.linalg.svd(centred, full_matrices=False)[2][:2].T
    labels = graph.take(nodes, "label").to_pylist() if graph.labelled else [None] * len(nodes)
    firsts = [next(iter(label), None) if isinstance(label, list) else label for label in labels]
    return Map(centred[:-1] @ directions, [None if label is None else str(label) for label in firsts])
