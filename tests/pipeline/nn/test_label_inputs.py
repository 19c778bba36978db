"""--label-inputs: a node sees its neighbours' training labels, and no other."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from pipeline.config.settings import WorkerSettings
from pipeline.inference.known_labels import neighbour_labels
from pipeline.stores import View, Worker
from tests.graphs import communities, write_tables
from tests.pipeline.helpers import Sample, embed, on, train
from tests.timed import SMALL, Bank
from tests.typed import Shop, embed_types

LABELS = {"label_inputs": True, "sampler": "keyed", "precision": "float32"}


@pytest.mark.parametrize("direction", ["undirected", "directed", "both_directions"])
def test_the_summary_is_a_count_over_paths(tmp_path, direction):
    sample = Sample(nodes=80, edges=200)
    sample.directed = direction == "directed"
    graph = sample.partition(tmp_path, both_directions=direction == "both_directions")
    train(graph, tmp_path / "model", **LABELS, epochs=1)
    opened, inputs = Graph.open(Folder(graph)), sagepipe.load_model(tmp_path / "model")._model.labels
    found = neighbour_labels(inputs, Worker(opened, WorkerSettings(device="cpu")), View())[
        np.argsort(opened.nodes.read_column("id"))
    ]
    into = np.zeros((80, 80))
    into[sample.dst, sample.src] = sample.src != sample.dst
    both = np.maximum(into, into.T)
    paths = {
        "undirected": [both, both @ both],
        "directed": [into],
        "both_directions": [into.T, into.T @ into, into, into @ into.T],
    }
    known, expected = np.eye(3)[sample.labels] * (sample.split == "train")[:, None], []
    for counts in paths[direction]:
        total = (sums := (counts * (1 - np.eye(80))) @ known).sum(1, keepdims=True)
        expected += [sums / total.clip(min=1), total > 0, np.log1p(total) / 4]
    np.testing.assert_allclose(found, np.hstack(expected), atol=1e-6)


@pytest.mark.parametrize("kind", ["classes", "numbers", "lists"])
def test_no_node_sees_its_own_label_or_one_that_is_held_out(tmp_path, kind):
    def labelled(name, changed):
        sample = Sample()
        labels = np.where(changed, (sample.labels + 1) % 3, sample.labels)
        sample.labels = {"classes": labels, "numbers": labels + 0.5, "lists": [[int(each), 3] for each in labels]}[kind]
        return sample.partition(tmp_path / name)

    sample, graph = Sample(), labelled("plain", False)
    train(graph, model := tmp_path / "model", **LABELS, fanouts="5,5,5")
    node = next(node for node in sample.src if sample.split[node] == "train")
    before = embed(graph, model, tmp_path / "before")["embedding"]
    held_out = embed(labelled("held", sample.split != "train"), model, tmp_path / "held-out")["embedding"]
    np.testing.assert_array_equal(held_out, before)
    moved = np.abs(embed(labelled("one", np.arange(300) == node), model, tmp_path / "after")["embedding"] - before).max(
        1
    )
    assert moved[node] < 1e-6 and (moved[sample.dst[(sample.src == node) & (sample.dst != node)]] > 1e-4).all()
    sagepipe.embed(graph=graph, model=model, out=tmp_path / "few", only=np.array([3, node + 9]))
    few = pq.read_table(tmp_path / "few").to_pydict()
    np.testing.assert_allclose(few["embedding"], before[few["id"]], atol=1e-5)


def test_they_teach_what_features_cannot_and_nothing_where_labels_are_random(tmp_path):
    nodes, edges = communities(900, 6000)
    nodes["features"] = np.random.default_rng(0).normal(size=(900, 2))
    results = {}
    for name, labels in {
        "alike": nodes["label"],
        "random": np.random.default_rng(1).permutation(nodes["label"]),
    }.items():
        sagepipe.partition(
            **write_tables(tmp_path / name, nodes | {"label": labels}, edges), out=(graph := tmp_path / name / "graph")
        )
        results[name] = train(graph, tmp_path / name / "model", **LABELS, epochs=15)
    assert results["alike"]["test"]["micro_f1"] > 0.95
    assert results["random"]["losses"][-1] > 0.9  # a leak would take it far below ln 3


def test_a_typed_graph_on_any_workers_and_in_a_night(tmp_path):
    shop = Shop()
    shop.tables["bought"].pop("split"), shop.schema["edges"]["bought"].pop("edge-split-column")
    graph = shop.partition(tmp_path)
    alone = train(graph, model := tmp_path / "model", **LABELS)
    expected = embed_types(graph, model, tmp_path / "alone")["item"]
    with on(2):
        assert train(graph, tmp_path / "two", **LABELS, store="partitioned")["losses"] == pytest.approx(
            alone["losses"], abs=1e-4
        )
        np.testing.assert_allclose(embed_types(graph, model, tmp_path / "both")["item"], expected, atol=1e-5)
    night = sagepipe.nightly(schema=tmp_path / "tables" / "schema.yaml", model=model, root=tmp_path / "root")
    rows = pq.read_table(f"{night['path']}/type=item").sort_by("id")["embedding"].to_pylist()
    torch.testing.assert_close(torch.tensor(rows), torch.tensor(expected), atol=1e-5, rtol=0)


def test_refusals(graph, tmp_path):
    with pytest.raises(sagepipe.InputError, match="needs labels"):
        train(graph, tmp_path / "link", **LABELS, objective="link")
    timed, targets = Bank().partition(tmp_path / "bank")
    with pytest.raises(sagepipe.InputError, match="does not go with times"):
        sagepipe.train(graph=timed, targets=targets, out=tmp_path / "timed", label_inputs=True, **SMALL)
    train(graph, model := tmp_path / "model", **LABELS, epochs=1)
    with pytest.raises(sagepipe.InputError, match=r"has no labels\. Give the node table its label column"):
        embed(Sample().partition(tmp_path, label_column=""), model, tmp_path / "out")


def test_an_id_vector_cannot_give_a_node_its_own_label(tmp_path):
    """Ten accounts share a device. Its vector can learn their total, from which the other nine's leave the tenth."""
    labels = np.random.default_rng(0).integers(2, size=600)
    pq.write_table(pa.table({"id": np.arange(600), "x": np.ones(600), "label": labels}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"src": np.arange(600), "dst": np.arange(600) // 10}), tmp_path / "e.parquet")
    (tmp_path / "schema.yaml").write_text(
        "nodes: {account: {path: a.parquet, feature-columns: x}}\n"
        "edges: {uses: {path: e.parquet, src-type: account, dst-type: device}}"
    )
    sagepipe.partition(schema=tmp_path / "schema.yaml", out=tmp_path / "graph", parts=1)
    losses = train(tmp_path / "graph", tmp_path / "model", **LABELS, fanouts="2", epochs=30, batch_size=64)["losses"]
    assert min(losses) > 0.45  # knowing the mean of each half of a device gives 0.53, and chance is 0.69
