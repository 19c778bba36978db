"""Fills in, as a manifest's JSON is read, the keys that its format version did not have yet."""

import fnmatch
from typing import Any

from partitioning.formats.layout import CHANGES, PARTS, ROTATION, STATE, WEIGHTS, part_file, shard_file
from partitioning.formats.time_units import DAY
from partitioning.formats.types import NODE_TYPE, RELATION
from partitioning.io import Folder


def upgraded(folder: Folder, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON of the manifest of `folder` as today's release would have written it."""
    stored = dict(stored)
    version = stored["format_version"]
    if version == 1:
        stored["contents"] = contents_of_version_1(folder, stored)
    if stored["kind"] not in ("graph", "model"):
        return stored
    if version < 3:
        stored |= types_before_version_3(stored)
    if version < 4:
        stored |= delays_before_version_4(stored)
    if stored["kind"] == "model":
        stored.setdefault("threshold_target", threshold_target(stored))
        stored.setdefault("head", head_name(stored))
        stored.setdefault("edge_encodings", edge_encodings(stored))
    return stored


def contents_of_version_1(folder: Folder, stored: dict[str, Any]) -> dict[str, Any]:
    """Lists a version 1 folder's files. It recorded no sizes, and only half of a graph's and a model's digests."""
    if stored["kind"] == "model":
        return {WEIGHTS: {"sha256": stored["fingerprint"]}}
    if stored["kind"] == "graph":
        return {
            shard_file(table, number): {"sha256": shard[f"{table}_digest"]}
            for number, shard in enumerate(stored["shards"])
            for table in ("nodes", "edges")
        }
    if stored["kind"] == "tables":
        return {name: {} for name in fnmatch.filter(folder.files(), f"*/{PARTS}")}
    names = list(stored["files"])
    if stored["rotated"]:
        names.append(ROTATION)
    if stored.get("backfill") is False:  # a night with a feed
        names += [f"{STATE}/{name}" for name in stored["files"]]
        names.append(f"{CHANGES}/{part_file(0)}")
    return {name: {} for name in names}


def types_before_version_3(stored: dict[str, Any]) -> dict[str, Any]:
    """Describes the nodes and edges of an older graph or model as one node type and one relation."""
    names = stored.get("column_names") or {"nodes": [], "edges": {}}
    tables = stored["tables"]
    nodes = {"tables": tables, "feature_widths": stored["feature_widths"], "column_names": names["nodes"]}
    edges = {"tables": tables, "column_names": names["edges"]}
    added = {"typed": False, "node_types": {NODE_TYPE: nodes}, "relations": {RELATION: edges}}
    if stored["kind"] == "model":
        relation = None if stored["objective"] == "supervised" else RELATION
        return added | {"encodings": {NODE_TYPE: stored["encoding"]}, "relation": relation}
    nodes |= {key: stored[key] for key in ("nodes", "id_type", "label_type", "split", "isolated")}
    nodes |= {"shards": len(stored["shards"]), "inputs": stored["inputs"]["nodes"]}
    edges |= {"edges": stored["edges"], "dropped": stored["dropped"], "inputs": stored["inputs"]["edges"]}
    edges |= {"split": {"train": stored["edges"], "val": 0, "test": 0}}
    return added | {"shards": [shard | {"edges_by_relation": {RELATION: shard["edges"]}} for shard in stored["shards"]]}


def threshold_target(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the setting that chose a model's threshold. Up to version 3, only its flags tell."""
    flags = stored.get("made_from", {})
    names = {"--threshold": "threshold", "--target-precision": "target_precision", "--target-recall": "target_recall"}
    return {name: flags[flag] for flag, name in names.items() if flag in flags}


def edge_encodings(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the encodings of the relations of a model whose manifest has none. Its settings tell them."""
    encodings = {}
    for name, relation in stored["relations"].items():
        has_columns = any(relation.get(key) for key in ("feature_columns", "categorical_columns", "timestamp_columns"))
        if has_columns or relation["tables"].get("time_column"):
            encodings[name] = {"log": stored["settings"].get("feature_transform") == "log"}
    return encodings


def head_name(stored: dict[str, Any]) -> str:
    """Returns the head of a model whose manifest names none."""
    if stored.get("label_scale"):
        return "regression"
    return "classification" if stored.get("classes") else "similarity"


def delays_before_version_4(stored: dict[str, Any]) -> dict[str, Any]:
    """Shows the edges of an older graph from the next day, if its times are dates."""
    timeline = stored.get("timeline")
    timed = {name: keys for name, keys in stored["relations"].items() if keys["tables"].get("time_column")}
    if not timeline or timeline["kind"] != "date" or not timed:
        return {}
    delayed = {name: keys | {"delay": DAY} for name, keys in timed.items()}
    return {"relations": stored["relations"] | delayed, "timeline": timeline | {"now": timeline["latest"] + DAY}}
