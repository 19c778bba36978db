"""Converts each public data set. Its function here yields ("nodes" or "edges", a table), a few rows at a time."""

import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from partitioning.datasets.source import Files, published_files
from partitioning.formats.layout import part_file
from partitioning.formats.manifest import TablesManifest
from partitioning.io import Folder, InputError, log, redacted

Rows = Iterator[tuple[str, pa.Table]]
_NODES_AT_ONCE = 1 << 15
_EDGES_AT_ONCE = 1 << 22
_SPLITS = {"train": "train", "valid": "val", "test": "test"}


def _nodes(ids: np.ndarray, features: np.ndarray, label: pa.Array, split: pa.Array | None) -> Rows:
    columns = pa.table({"id": ids, "label": label} | ({} if split is None else {"split": split}))
    if len(features) != len(columns):
        raise ValueError(f"it has {len(features):,} rows of features for {len(columns):,} nodes")
    for start in range(0, len(ids), _NODES_AT_ONCE):
        rows = features[start : start + _NODES_AT_ONCE].astype(np.float32)
        lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
        yield "nodes", columns.slice(start, len(rows)).add_column(1, "features", lists)


def _edges(src: np.ndarray, dst: np.ndarray) -> Rows:
    table = pa.table({"src": src, "dst": dst})
    for start in range(0, max(len(table), 1), _EDGES_AT_ONCE):
        yield "edges", table.slice(start, _EDGES_AT_ONCE).cast(pa.schema({"src": pa.int64(), "dst": pa.int64()}))


def _text(path: Path, delimiter: str = ",") -> pa.Table:
    return csv.read_csv(path, csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter=delimiter))


def _matrix(table: pa.Table) -> np.ndarray:
    return np.stack([column.to_numpy().astype(np.float32) for column in table.columns], 1)


def reddit(files: Files) -> Rows:
    """Reads DGL's Reddit. A node's id is its row number, which is what the graph's matrix refers to."""
    with np.load(files.find("reddit_data.npz"), allow_pickle=False) as data:
        label = pa.array(data["label"].astype(np.int64).ravel())
        split = pa.array([None, *_SPLITS.values()]).take(data["node_types"].astype(np.int64).ravel())
        yield from _nodes(np.arange(len(label)), data["feature"], label, split)
    with np.load(files.find("reddit_graph.npz"), allow_pickle=False) as graph:
        yield from _edges(*(graph[name].astype(np.int32, copy=False) for name in ("row", "col")))


def ppi(files: Files) -> Rows:
    """Reads DGL's PPI. Its node numbers restart in each split, so the ids count on through train, valid and test."""
    first = 0
    for name, split in _SPLITS.items():
        features = np.load(files.find(f"{name}_feats.npy"), allow_pickle=False)
        flags = np.load(files.find(f"{name}_labels.npy"), allow_pickle=False)
        label = pa.array([row.nonzero()[0] for row in flags], pa.list_(pa.int64()))
        yield from _nodes(first + np.arange(len(flags)), features, label, pa.repeat(split, len(flags)))
        links = json.loads(files.find(f"{name}_graph.json").read_bytes())["links"]
        yield from _edges(*(first + np.array([link[end] for link in links], np.int64) for end in ("source", "target")))
        first += len(flags)


def ogb(scheme: str) -> Callable[[Files], Rows]:
    """Returns the reader of an OGB node property data set whose split is called `scheme`."""

    def read_tables(files: Files) -> Rows:
        label = _text(files.find("raw/node-label.csv"))[0].cast(pa.int64())
        split = np.full(len(label), None)
        for name, word in _SPLITS.items():
            split[_text(files.find(f"split/{scheme}/{name}.csv"))[0].to_numpy()] = word
        features = _matrix(_text(files.find("raw/node-feat.csv")))
        yield from _nodes(np.arange(len(label)), features, label, pa.array(split, pa.string()))
        del features
        yield from _edges(*_text(files.find("raw/edge.csv")).columns)

    return read_tables


def cora(files: Files) -> Rows:
    """Reads the LINQS Cora, which has no split. An edge leads from the paper that cites to the paper cited."""
    papers = _text(files.find("cora.content"), "\t")
    yield from _nodes(papers[0], _matrix(papers.select(range(1, papers.num_columns - 1))), papers.columns[-1], None)
    cited, citing = _text(files.find("cora.cites"), "\t").columns
    yield from _edges(citing, cited)


_OGB = "https://snap.stanford.edu/ogb/data/nodeproppred"
DATASETS: dict[str, tuple[str, Callable[[Files], Rows]]] = {
    "reddit": ("https://data.dgl.ai/dataset/reddit.zip", reddit),
    "ppi": ("https://data.dgl.ai/dataset/ppi.zip", ppi),
    "ogbn-arxiv": (f"{_OGB}/arxiv.zip", ogb("time")),
    "ogbn-products": (f"{_OGB}/products.zip", ogb("sales_ranking")),
    "cora": ("https://linqs-data.soe.ucsc.edu/public/lbc/cora.tgz", cora),
}


def convert(name: str, source: str | None, cache: Path, out: Folder) -> TablesManifest:
    """Writes a data set's tables under `out`, from `source` or else its own URL, and returns their manifest."""
    url, read_tables = DATASETS[name]
    rows = {"nodes": 0, "edges": 0}
    shards = {"nodes": 0, "edges": 0}
    with published_files(source or url, cache) as files:
        log.info("Writing the tables.")
        try:
            for kind, table in read_tables(files):
                with out.writing(f"{kind}/{part_file(shards[kind])}") as path:
                    pq.write_table(table, path, use_dictionary=["label", "split"])
                rows[kind] += len(table)
                shards[kind] += 1
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, pa.ArrowException) as error:
            raise InputError(f"{files.origin} is not {name} as it is published: {error}") from None
    return TablesManifest(name=name, source=redacted(source or url), nodes=rows["nodes"], edges=rows["edges"])
