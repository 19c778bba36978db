"""Text columns, from the tables to the model's inputs, its explanations and its nights."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from partitioning.tables import features
from partitioning.tables.words import words_of
from pipeline.encoders import text
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.inference.saved_model import load_saved_model
from tests.worker_group import on_worker_group

QUICK = {"parts": 1, "report": False, "dim": 16, "fanouts": (3, 3), "batch_size": 128}
TOPICS = ["graph", "protein", "market"]


def titles(labels, seed=0, filler="w"):
    """Each has its class's word three times, and five others, of which some are common and most are rare."""
    random = np.random.default_rng(seed)
    numbers = (random.random((len(labels), 5)) ** 2 * 1500).astype(int)
    rows = zip(labels, numbers, strict=True)
    return [" ".join([*[TOPICS[label].title()] * 3, *(f"{filler}{number}" for number in row)]) for label, row in rows]


def papers(count=600):
    random = np.random.default_rng(1)
    labels = random.integers(3, size=count)
    nodes = pd.DataFrame({"id": np.arange(count), "title": titles(labels), "label": labels})
    nodes["split"] = np.resize(["train", "train", "train", "val", "test"], count)
    nodes.loc[[0, 1, 2], "title"] = [None, "", "  "]
    edges = pd.DataFrame(random.integers(count, size=(count, 2)), columns=["src", "dst"])
    return nodes, edges


def written(folder, nodes, edges):
    folder.mkdir(exist_ok=True)
    nodes.to_parquet(folder / "nodes.parquet")
    edges.to_parquet(folder / "edges.parquet")
    return {"nodes": folder / "nodes.parquet", "edges": folder / "edges.parquet"}


def text_state(model, node_type="node"):
    return ModelManifest.read(Folder(model)).encodings[node_type].other_kinds["text"]


def embeddings_of(table):
    table = table if isinstance(table, pd.DataFrame) else table.to_pandas()
    return np.stack(table.sort_values("id")["embedding"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    nodes, edges = papers()
    nodes.loc[nodes["split"] == "test", "title"] += " secret"
    tables = written(folder, nodes, edges)
    result = sagepipe.run(**tables, text_columns="title", inductive=True, epochs=15, out=folder / "out", **QUICK)
    return folder / "out", nodes, edges, result


def test_inputs_are_scikit_learns_tf_idf_of_the_training_rows(trained):
    out, nodes, _, _ = trained
    reference = TfidfVectorizer(min_df=2, sublinear_tf=True)
    reference.fit([title for title in nodes[nodes["split"] == "train"]["title"].dropna() if title.strip()])
    stored = Graph.open(Folder(out / "graph")).nodes
    ids = stored.read(0, ["id"])[0].to_numpy()
    expected = reference.transform(nodes["title"].fillna("")[ids]).toarray()

    encoder = load_saved_model(Folder(out / "model"), ModelManifest.read(Folder(out / "model"))).encoders["node"]
    names = encoder.names()
    assert sorted(names) == [f"title: {word}" for word in reference.get_feature_names_out()]
    assert "title: secret" not in names
    found = encoder.stored_inputs(Columns.of_shard(stored, 0)).numpy()
    np.testing.assert_allclose(found[:, np.argsort(names)], expected, atol=1e-4)


def test_the_model_learns_from_words_and_explains_by_them(trained):
    out, nodes, _, result = trained
    assert result["train"]["test"]["micro_f1"] > 0.9
    explained = sagepipe.explain(id=9, graph=out / "graph", model=out / "model")
    assert f"title: {TOPICS[nodes['label'][9]]}" in json.dumps(explained["features"][:2])


def test_baselines_read_the_words(trained, tmp_path):
    out, _, _, _ = trained
    evaluated = sagepipe.evaluate(graph=out / "graph", embeddings=out / "embeddings")
    assert evaluated["scores"]["raw_features"]["micro_f1"] > 0.95
    baselines = sagepipe.train(graph=out / "graph", out=tmp_path / "model", epochs=1, dim=8)["baselines"]
    assert min(baselines[name]["micro_f1"] for name in ("raw_features", "trees")) > 0.95


def test_frames_get_the_embeddings_of_the_job(trained):
    out, nodes, edges, _ = trained
    found = sagepipe.load_model(out / "model").embed(nodes, edges)
    np.testing.assert_allclose(embeddings_of(found), embeddings_of(pd.read_parquet(out / "embeddings")), atol=2e-3)


@pytest.mark.parametrize("change", ["honest", "emptied", "translated"])
def test_a_night_notices_text_that_is_gone_or_foreign(trained, tmp_path, change):
    out, nodes, edges, _ = trained
    added = pd.DataFrame({"id": np.arange(1000, 1100), "title": titles([0, 1] * 50, seed=5)})
    nodes = pd.concat([nodes[["id", "title"]], added], ignore_index=True)
    night = {"model": out / "model", "root": tmp_path / "root"}
    if change == "honest":
        nodes.loc[10:30, "title"] += " revised"
        sagepipe.nightly(**written(tmp_path, nodes, edges), **night)
        assert (tmp_path / "root" / "_latest.json").exists()
        return
    nodes["title"] = None if change == "emptied" else titles([0] * len(nodes), filler="fremd")
    with pytest.raises(sagepipe.HeldBackError, match="title"):  # the comparison of each node with itself is off
        sagepipe.nightly(**written(tmp_path, nodes, edges), max_column_change=100, max_model_drift=9, **night)


def test_a_csv_file_gives_the_same_graph(trained, tmp_path):
    out, nodes, _, _ = trained
    nodes.to_csv(tmp_path / "nodes.csv", index=False)
    tables = {"nodes": tmp_path / "nodes.csv", "edges": out.parent / "edges.parquet"}
    sagepipe.partition(**tables, text_columns="title", parts=1, out=tmp_path / "graph")
    assert Graph.open(Folder(tmp_path / "graph")).nodes.read(0) == Graph.open(Folder(out / "graph")).nodes.read(0)


def test_a_model_that_read_free_text_as_a_category_goes_on(tmp_path, monkeypatch):
    nodes, edges = papers(100)
    tables = written(tmp_path, nodes.assign(size=nodes["id"] % 7), edges)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(features, "is_free_text", lambda cells: False)
        sagepipe.run(**tables, feature_columns="size,title", epochs=1, out=tmp_path / "out", **QUICK)
    sagepipe.nightly(**tables, model=tmp_path / "out" / "model", root=tmp_path / "root")
    sagepipe.partition(**tables, feature_columns="size", categorical_columns="title", out=tmp_path / "graph", parts=1)
    sagepipe.embed(graph=tmp_path / "graph", model=tmp_path / "out" / "model", out=tmp_path / "embedded")


def test_words_of_other_scripts():
    assert words_of("A Graph's ＧＮＮ, café") == ["graph", "gnn", "café"]  # noqa: RUF001
    assert words_of("图神经网络 和 GPU") == ["图神", "神经", "经网", "网络", "和", "gpu"]
    assert words_of("हिन्दी भाषा।") == ["हिन्दी", "भाषा"]


def test_free_text_is_no_category(tmp_path):
    nodes, edges = papers(2000)
    products = np.array([f"red lunch box {number}" for number in range(1500)])
    edges = pd.concat([edges] * 4, ignore_index=True)
    edges["product"] = np.resize(products, len(edges))  # nearly all of the first rows differ
    edges["review"] = titles([0] * len(edges))
    nodes["country"] = np.resize(["United States of America", "Isle of Man"], len(nodes))
    nodes["chinese"] = [f"图神经网络的第{number}种应用方法" for number in range(len(nodes))]
    plan = written(tmp_path, nodes, edges) | {"out": tmp_path / "out", "dry_run": True}
    for column in ("title", "chinese"):
        with pytest.raises(sagepipe.InputError, match=f"'{column}' is free text.* to --text-columns"):
            sagepipe.run(**plan, feature_columns=column)
    with pytest.raises(sagepipe.InputError, match=r"'review' is free text.* to --edge-text-columns"):
        sagepipe.run(**plan, edge_feature_columns="review")
    with pytest.raises(sagepipe.InputError, match="in both --text-columns and --categorical-columns"):
        sagepipe.run(**plan, text_columns="title", categorical_columns="title")
    with pytest.raises(sagepipe.InputError, match="'id' holds numbers"):
        sagepipe.run(**plan, text_columns="id")
    with pytest.raises(sagepipe.InputError, match=r"has no column 'titel'.*--text-columns"):
        sagepipe.run(**plan, text_columns="titel")
    sagepipe.run(**plan, feature_columns="country", edge_feature_columns="product", categorical_columns="title")


def test_an_edge_table_takes_the_text_that_nodes_lack(tmp_path):
    nodes, _ = papers(400)
    nodes = nodes[["id", "label", "split"]]
    edges = pd.DataFrame({"src": nodes["id"], "dst": 400, "review": titles(nodes["label"])})
    edges.loc[0, "review"] = None
    edges.loc[1, "review"] = " ".join(f"long{number}" for number in range(500))
    nodes = pd.concat([nodes, pd.DataFrame({"id": [400]})], ignore_index=True)
    tables = written(tmp_path, nodes, edges)
    result = sagepipe.run(**tables, text_columns="review", epochs=15, out=tmp_path / "out", **QUICK)
    assert result["train"]["test"]["micro_f1"] > 0.9
    found = sagepipe.load_model(tmp_path / "out" / "model").embed(nodes, edges)
    expected = embeddings_of(pd.read_parquet(tmp_path / "out" / "embeddings"))
    np.testing.assert_allclose(embeddings_of(found), expected, atol=2e-3)

    night = {"model": tmp_path / "out" / "model"}
    sagepipe.nightly(**tables, root=tmp_path / "honest", **night)
    edges["review"] = titles([0] * len(edges), filler="fremd")
    with pytest.raises(sagepipe.HeldBackError, match="review"):
        sagepipe.nightly(**written(tmp_path / "later", nodes, edges), root=tmp_path / "foreign", **night)


def timed_shop(folder, late_word):
    """Products whose titles have versions, and customers whose label is the topic of what they bought."""
    folder.mkdir()
    topics = np.arange(300) % 3
    early = pd.DataFrame({"id": np.arange(300), "at": 0, "title": titles(topics)})
    late = early.assign(at=25, title=early["title"] + f" {late_word}")
    pd.concat([early, late]).to_parquet(folder / "products.parquet")
    pd.DataFrame({"src": np.arange(300), "dst": np.arange(300), "at": 1}).to_parquet(folder / "sales.parquet")
    splits = {10: "train", 20: "val", 30: "test"}
    rows = [pd.DataFrame({"id": np.arange(300), "time": at, "label": topics, "split": splits[at]}) for at in splits]
    pd.concat(rows).to_parquet(folder / "targets.parquet")
    (folder / "schema.yaml").write_text(
        "nodes: {product: {path: products.parquet, time-column: at, text-columns: [title]}}\n"
        "edges: {bought: {path: sales.parquet, src-type: customer, dst-type: product, time-column: at}}\n"
    )
    return {"schema": folder / "schema.yaml", "targets": folder / "targets.parquet", "target_type": "customer"}


def test_timed_text_is_reduced_and_knows_no_later_version(tmp_path):
    shop = timed_shop(tmp_path / "shop", "recalled")
    result = sagepipe.run(**shop, epochs=25, learning_rate=0.01, out=tmp_path / "out", **QUICK)
    assert result["train"]["val"]["micro_f1"] > 0.9
    state = text_state(tmp_path / "out" / "model", "product")
    assert "graph" in state["title"]["words"]
    assert "recalled" not in state["title"]["words"]
    assert text.TextEncoder(ColumnSchema(texts=["title"]), state).names == ["title"] * 64


def test_a_sampled_vocabulary_does_not_depend_on_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_MOST_TEXTS", 100)
    tables = written(tmp_path, *papers())
    for parts in (1, 3):
        settings = QUICK | {"parts": parts, "epochs": 1}
        sagepipe.run(**tables, text_columns="title", out=tmp_path / str(parts), **settings)
    state = text_state(tmp_path / "1" / "model")
    assert state == text_state(tmp_path / "3" / "model")
    assert 20 < len(state["title"]["words"]) < 150  # all texts would give about 500


@pytest.mark.slow
def test_two_workers_fit_the_same_vocabulary(tmp_path):
    shop = timed_shop(tmp_path / "shop", "recalled")
    plain = written(tmp_path, *papers()) | {"text_columns": "title", "report": True}
    for node_type, tables in {"product": shop, "node": plain}.items():
        out = tmp_path / node_type
        one = sagepipe.run(**QUICK | tables, epochs=1, out=out / "one")
        with on_worker_group(2):
            two = sagepipe.run(**QUICK | tables | {"parts": 4}, epochs=1, store="partitioned", out=out / "two")
        assert text_state(out / "one" / "model", node_type) == text_state(out / "two" / "model", node_type)
    assert two["train"]["baselines"]["raw_features"] == one["train"]["baselines"]["raw_features"]
