"""A node's nearest neighbours by cosine, in one pass over the files after the one that finds it."""

from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.embeddings import Embeddings, as_rows
from partitioning.errors import InputError
from partitioning.ids import as_json
from partitioning.keys import keys_of


def nearest(embeddings: Embeddings, node_id: str, count: int) -> dict[str, Any]:
    key = keys_of(pa.array([node_id]))[0]
    found, vector = _find(embeddings, key, node_id)
    best: list[dict[str, Any]] = []
    for batch in embeddings.batches(["id", "embedding"]):
        cosines = as_rows(batch["embedding"]) @ vector
        others = np.flatnonzero(keys_of(batch["id"]) != key)
        rows = others[np.argsort(-cosines[others], kind="stable")[:count]]
        best += [{"id": as_json(batch["id"][row]), "similarity": float(cosines[row])} for row in rows]
        best = sorted(best, key=lambda neighbour: -neighbour["similarity"])[:count]
    return {"id": found, "neighbours": best}


def _find(embeddings: Embeddings, key: np.uint64, node_id: str) -> tuple[Any, np.ndarray]:
    for name in embeddings.manifest["files"]:
        ids = embeddings.read(name, ["id"])["id"].combine_chunks()
        if len(rows := np.flatnonzero(keys_of(ids) == key)):
            return as_json(ids[rows[0]]), as_rows(embeddings.read(name, ["embedding"])[0])[rows[0]]
    raise InputError(f"{embeddings.folder} has no node {node_id!r}. Check its spelling.")
