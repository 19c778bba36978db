"""Exact nearest-neighbour search by cosine, streaming over the files of a folder of embeddings."""

from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.formats.embeddings import Embeddings, as_rows
from partitioning.formats.id_hashes import hash_ids
from partitioning.io import InputError
from partitioning.tables.ids import as_json


def nearest(embeddings: Embeddings, node_id: str, count: int) -> dict[str, Any]:
    """Returns the `count` nodes whose embeddings are nearest to that of `node_id`, as the JSON of `similar`."""
    id_hash = hash_ids(pa.array([node_id]))[0]
    stored_id, vector = _find(embeddings, id_hash, node_id)
    neighbours: list[dict[str, Any]] = []
    for batch in embeddings.batches(["id", "embedding"]):
        cosines = as_rows(batch["embedding"]) @ vector
        other_rows = np.flatnonzero(hash_ids(batch["id"]) != id_hash)
        best_rows = other_rows[np.argsort(-cosines[other_rows], kind="stable")[:count]]
        neighbours += [{"id": as_json(batch["id"][row]), "similarity": float(cosines[row])} for row in best_rows]
        neighbours = sorted(neighbours, key=lambda neighbour: -neighbour["similarity"])[:count]
    return {"id": stored_id, "neighbours": neighbours}


def _find(embeddings: Embeddings, id_hash: np.uint64, node_id: str) -> tuple[Any, np.ndarray]:
    """Returns a node's id in the type that it is stored in, and its embedding."""
    for name in embeddings.files:
        ids = embeddings.read(name, ["id"])["id"].combine_chunks()
        matches = np.flatnonzero(hash_ids(ids) == id_hash)
        if len(matches):
            row = matches[0]
            vectors = as_rows(embeddings.read(name, ["embedding"])["embedding"])
            return as_json(ids[row]), vectors[row]
    raise InputError(f"{embeddings.folder} has no {embeddings.node_type or 'node'} {node_id!r}. Check its spelling.")
