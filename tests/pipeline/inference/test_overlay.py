"""Rows in memory, alone or laid over shards, against brute force: partition the joined tables, and embed those."""

import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.inventory import Inventory
from partitioning.formats.lookup import GraphLookup
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from partitioning.schema.frames import as_table
from pipeline.inference.frames import graph_of_frames
from pipeline.inference.id_files import SavedIdVectors
from pipeline.inference.local import LocalSource
from pipeline.inference.predictor import Predictor
from pipeline.inference.saved_model import load_saved_model
from pipeline.sampling.query import Query
from pipeline.stores import Cache, Seeds, Worker
from tests.pipeline.helpers import Sample, train
from tests.timed import SMALL, Bank, day, rows_in
from tests.typed import Shop


class Served:
    """A model over a stored graph, as a server would hold them."""

    def __init__(self, graph, model, memory=1 << 30):
        self.folder = Folder(model)
        self.manifest = ModelManifest.read(self.folder)
        self.model = load_saved_model(self.folder, self.manifest)
        self.id_vectors = SavedIdVectors(self.folder, self.manifest)
        self.stored = GraphLookup(Graph.open(Folder(graph)), memory)

    def embed(self, node_type, ids, nodes=None, edges=None, time=None):
        node_frames = {name: as_table(frame, "nodes") for name, frame in (nodes or {}).items()}
        edge_frames = {name: as_table(frame, "edges") for name, frame in (edges or {}).items()}
        graph, _ = graph_of_frames(self.folder, self.manifest, node_frames, edge_frames, self.stored)
        numbers = graph.find(node_type, hash_ids(pa.array(ids)))
        assert (numbers >= 0).all()
        query = Query((Seeds(node_type, torch.from_numpy(numbers)),), time=time)
        return Predictor(self.model, LocalSource(graph, self.id_vectors)).predict(query).embeddings().numpy()


def assert_as_in(folder, served, node_type, **rows):
    """Every node is as in a folder of embeddings, be it asked about alone or with all others."""
    expected = rows_in(folder)
    vectors = np.stack(expected["embedding"])
    np.testing.assert_allclose(served.embed(node_type, expected["id"], **rows), vectors, atol=1e-5)
    for row in (0, 1, -1):
        alone = served.embed(node_type, [expected["id"].iloc[row]], **rows)
        np.testing.assert_allclose(alone[0], vectors[row], atol=1e-5)
    return vectors


def plain_tables(count=200):
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(count), "size": random.normal(size=count), "label": np.arange(count) % 2})
    nodes["colour"] = random.choice(["red", "blue"], count)
    nodes["split"] = random.choice(["train", "val", "test"], count)
    src, dst = random.integers(count, size=(2, 2 * count))
    return nodes, pd.DataFrame({"src": src, "dst": dst, "weight": random.random(2 * count) + 0.1})


def plain_rows(nodes, edges):
    """A changed node and two new ones. The edges are new, repeat a stored one either way round, or are no edges."""
    new_nodes = nodes[:3].assign(id=[0, 900, 901], size=[3.0, np.nan, 1e6], split="train", colour=["red", None, "x"])
    src, dst = edges.loc[0, ["src", "dst"]].astype(int)
    pairs = [(900, 1), (1, 900), (900, 901), (5, 901), (1, 7), (src, dst), (dst, src), (8, 8), (1, 9)]
    return new_nodes, pd.DataFrame(pairs, columns=["src", "dst"]).assign(weight=[2.0] * 8 + [0.0])


@pytest.mark.parametrize(
    ("reading", "training"),
    [
        ({"weight_column": "weight"}, {"degree_features": True, "id_embeddings": "on"}),
        ({"directed": True, "method": "metis"}, {"degree_features": True, "aggregator": "lstm", "lstm_dim": 4}),
        ({"both_directions": True, "edge_feature_columns": "weight"}, {"label_inputs": True, "fanouts": "3"}),
    ],
    ids=["weights", "directed, in clusters", "edge features and labels"],
)
def test_a_plain_graph(tmp_path, reading, training):
    nodes, edges = plain_tables()
    new_nodes, new_edges = plain_rows(nodes, edges)
    reading = reading | {"feature_columns": "size,colour", "parts": 2}
    sagepipe.partition(nodes=nodes, edges=edges, out=tmp_path / "stored", **reading)
    train(tmp_path / "stored", tmp_path / "model", **SMALL | training)
    joined = {"nodes": pd.concat([nodes[1:], new_nodes]), "edges": pd.concat([edges, new_edges])}
    sagepipe.partition(**joined, out=tmp_path / "joined", **reading)
    for name in ("stored", "joined"):
        sagepipe.embed(graph=tmp_path / name, model=tmp_path / "model", out=tmp_path / f"of-{name}")

    served = Served(tmp_path / "stored", tmp_path / "model")
    laid = assert_as_in(tmp_path / "of-joined", served, "node", nodes={"node": new_nodes}, edges={"edge": new_edges})
    afterwards = assert_as_in(tmp_path / "of-stored", served, "node")
    assert np.abs(laid[1] - afterwards[1]).max() > 0.01
    in_memory = sagepipe.load_model(tmp_path / "model").embed(**joined).sort_by("id")
    np.testing.assert_allclose(in_memory["embedding"].to_pylist(), laid, atol=1e-5)


def test_a_typed_graph_whose_edges_bring_new_nodes(tmp_path):
    shop = Shop()
    stored = shop.partition(tmp_path / "stored")
    train(stored, tmp_path / "model", degree_features=True, id_embeddings="on", **SMALL)
    item = pd.DataFrame({"id": [500], "features": [np.ones(5, np.float32)], "label": [0], "split": ["test"]})
    edges = {
        "bought": pd.DataFrame({"src": [0, 700, 700], "dst": [500, 500, 0], "split": "val"}),
        "follows": pd.DataFrame({"src": [701, 1], "dst": [1, 700]}),
    }
    for name, frame in {"item": item, **edges}.items():
        table = shop.tables[name]
        shop.tables[name] = {column: np.concatenate([table[column], frame[column].tolist()]) for column in table}
    sagepipe.embed(graph=shop.partition(tmp_path / "joined"), model=tmp_path / "model", out=tmp_path / "out")

    served = Served(stored, tmp_path / "model", memory=1000)  # too little to keep its shards
    for node_type in ("item", "user", "tag"):
        assert_as_in(tmp_path / "out" / f"type={node_type}", served, node_type, nodes={"item": item}, edges=edges)
    with pytest.raises(sagepipe.InputError, match=rf"not in {stored}, such as 500 in column 'dst' of edges\.bought"):
        served.embed("user", [0], edges=edges)


@pytest.mark.parametrize("versions", [False, True])
def test_a_timed_graph(tmp_path, versions):
    bank = Bank().with_versions() if versions else Bank()
    stored, targets = bank.partition(tmp_path / "stored")
    settings = SMALL | {"degree_features": True, "neighbours": "recent" if versions else "uniform"}
    sagepipe.train(graph=stored, targets=targets, out=tmp_path / "model", **settings)
    accounts = bank.tables["account"].sort_values("id", kind="stable")
    # These replace the first row of account 0, and add the account 99. No tags make a column of no type.
    changed = accounts[:1].assign(income=9.0, tags=None)
    new = changed.assign(id=99)
    if versions:
        new = pd.concat([new.assign(since=day(45.5)), changed.assign(id=1, since=day(50.5))])
    new_accounts = pd.concat([changed, new])
    edges = {
        "paid": bank.tables["paid"][:4].assign(src=[0, 99, 99, 1], dst=[0, 0, 77, 3], at=day([58, 59, 60, 20])),
        "sent": bank.tables["sent"][:2],
        "owns": pd.DataFrame({"src": [99, 99, 0], "dst": [0, 1, 1]}),
    }
    bank.tables["account"] = pd.concat([accounts[1:], new_accounts])
    for name, frame in edges.items():
        bank.tables[name] = pd.concat([bank.tables[name], frame])
    joined, _ = bank.partition(tmp_path / "joined")

    served = Served(stored, tmp_path / "model")
    for number in (48, 60.5):
        out = tmp_path / str(number)
        sagepipe.embed(graph=joined, model=tmp_path / "model", at=day(number), out=out)
        rows = {"nodes": {"account": new_accounts}, "edges": edges, "time": day(number).timestamp()}
        for node_type in ("account", "device"):
            assert_as_in(out / f"type={node_type}", served, node_type, **rows)


def test_a_call_costs_as_much_as_its_neighbourhood(model, tmp_path, monkeypatch):
    peaks = []
    for count in (1000, 100_000):
        sample = Sample(nodes=count, edges=count)
        served = Served(sample.partition(tmp_path / str(count), parts=1), model)
        rows = {
            "nodes": {"node": pd.DataFrame({"id": [-1], "features": [sample.x[0]]})},
            "edges": {"edge": pd.DataFrame({"src": [-1, -1], "dst": [3, 4]})},
        }
        first = served.embed("node", [-1], **rows)
        with monkeypatch.context() as patch:
            patch.delattr(Inventory, "parquet")  # no shard is read again
            tracemalloc.start()
            np.testing.assert_array_equal(served.embed("node", [-1], **rows), first)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 50_000  # less than one byte for each further node


def test_new_ids_may_be_text_among_numbers_and_are_never_row_numbers(tmp_path):
    nodes, edges = plain_tables()
    tables = {"nodes": nodes.drop(columns="id"), "edges": edges, "feature_columns": "size"}
    sagepipe.run(**tables, row_number_ids=True, out=tmp_path, **SMALL)
    served = Served(tmp_path / "graph", tmp_path / "model")

    def embed_as(node_id):
        new = {"node": pd.DataFrame({"id": [node_id], "size": [1.0]})}
        return served.embed("node", [node_id], new, {"edge": pd.DataFrame({"src": [node_id], "dst": [3]})})

    np.testing.assert_allclose(embed_as("guest-1"), embed_as(1000), atol=1e-6)
    with pytest.raises(sagepipe.InputError, match="nodes has no column 'id'"):
        served.embed("node", [0], {"node": pa.table({"size": [1.0]})})


def test_frames_need_no_worker_and_no_file(model, tmp_path, monkeypatch):
    sample = Sample()
    loaded = sagepipe.load_model(model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    for forbidden in (Worker, Cache):
        monkeypatch.setattr(forbidden, "__init__", None)
    nodes = pd.DataFrame({"id": range(300), "features": list(sample.x)})
    rows = loaded.embed(nodes, pd.DataFrame({"src": sample.src, "dst": sample.dst}))
    np.testing.assert_allclose(rows["embedding"].to_pylist(), sample.formula(model), atol=1e-4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": [1, 1]}, "^Node id 1 is repeated in nodes. .*Give rows like those"),
        ({"id": [1, None]}, "^nodes, row 2: "),
        ({"features": [[1.0] * 9, [np.inf] * 9]}, "^nodes, row 2: "),
        ({"features": [[1.0], [2.0]]}, "does not fit the frames: .*1 features"),
        ({"id": [1, 3]}, "name a node that is not in nodes, such as 2 in column 'dst' of edges"),
    ],
)
def test_errors_name_the_frame(model, change, message):
    nodes = pd.DataFrame({"id": [1, 2], "features": [[0.0] * 9] * 2} | change)
    with pytest.raises(sagepipe.InputError, match=message):
        sagepipe.load_model(model).embed(nodes, pd.DataFrame({"src": [1], "dst": [2]}))
