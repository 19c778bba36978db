"""A schema's tables become a typed graph, or a refusal that names the file, the key and the fix."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from partitioning.construct import edges as edge_tasks
from partitioning.formats.graph import Graph
from partitioning.io.storage import Folder
from tests.typed import SIZES, Shop


def edges_by_id(folder):
    graph = Graph.open(Folder(folder))
    ids = {name: each.read_column("id").to_numpy() for name, each in graph.node_sets.items()}
    found = {edge_type: each.into(np.arange(each.dst.num_nodes)) for edge_type, each in graph.edge_sets.items()}
    return {
        each: sorted(zip(ids[each[0]][edges.src], ids[each[2]][edges.dst], strict=True))
        for each, edges in found.items()
    }


@pytest.mark.parametrize(
    ("method", "per_group"), [("hash", 1 << 23), ("hash", 50), ("metis", 50), ("propagation", 1 << 23)]
)
def test_the_graph_is_dgls_heterograph_of_the_tables(tmp_path, monkeypatch, method, per_group):
    monkeypatch.setattr(edge_tasks, "NODES_PER_GROUP", per_group)
    shop = Shop()
    shop.schema["edges"]["follows"] |= {"directed": False, "both-directions": True}
    graph, expected = shop.partition(tmp_path, method=method), shop.dgl_graph()
    assert edges_by_id(graph) == {
        each: sorted(zip(*(end.tolist() for end in expected.edges(etype=each)), strict=True))
        for each in expected.canonical_etypes
    }
    described = sagepipe.info(graph, verify=True)
    assert {name: each["nodes"] for name, each in described["node_types"].items()} == SIZES
    assert described["relations"]["bought"]["split"]["val"] == shop.bought("val").sum()


def test_each_type_has_its_own_kind_of_id_and_a_repeated_pair_counts_in_its_earliest_split(tmp_path):
    (tmp_path / "orders.csv").write_text("customer,sku,part\n1,a,test\n1,a,train\n2,1,val\n2,b,\n")
    settings = {
        "src_column": "customer",
        "dst_column": "sku",
        "edge_split_column": "part",
        "src_type": "user",
        "dst_type": "item",
    }
    sagepipe.partition(edges=tmp_path / "orders.csv", out=tmp_path / "graph", **settings)
    assert edges_by_id(tmp_path / "graph")["user", "to", "item"] == [(1, "a"), (2, "1"), (2, "b")]
    assert sagepipe.info(tmp_path / "graph")["relations"]["to"]["split"] == {"train": 2, "val": 1, "test": 0}


BOUGHT = "path: bought.parquet, src-type: user, dst-type: item"
EDGES = f"edges: {{bought: {{{BOUGHT}}}}}\n"
BAD = {
    "edges: [": "is not valid YAML",
    "- a": "must hold lines such as",
    "edge: {}": "'edge' is not a key of a schema. Is it 'edges'?",
    "nodes: {item: {path: item.parquet}}": "has no relation",
    "edges: {bought: orders}": r"edges.bought: This must map keys",
    "edges: {bought: {src-type: user, dst-type: item}}": r"edges.bought: .*`path`",
    "edges: {bought: {path: bought.parquet, src-type: user}}": r"edges.bought: .*needs `dst-type`",
    "edges: {bought: {path: nowhere, src-type: user, dst-type: item}}": r"edges.bought: .*nowhere",
    f"edges: {{bought: {{{BOUGHT}, src-colum: a}}}}": r"edges.bought: 'src-colum' .*Is it 'src-column'",
    f"edges: {{bought: {{{BOUGHT}, src-column: a}}}}": r"edges.bought: .*`src-column`",
    f"edges: {{bought: {{{BOUGHT}, directed: maybe}}}}": r"edges.bought: `directed` must be true or false",
    f"edges: {{bought: {{{BOUGHT}}}, bought: {{{BOUGHT}}}}}": "'bought' is there twice",
    f"edges: {{bought: {{{BOUGHT}}}, rev_bought: {{{BOUGHT}}}}}": "edges.rev_bought: .*Rename it",
    f"edges: {{../up: {{{BOUGHT}}}}}": "'../up' is not valid",
    EDGES + "nodes: {items: {path: item.parquet}}": "nodes.items: no relation .*item, user",
    EDGES + "nodes: {item: {path: other.parquet}}": r"edges.bought: .*100.00%.*`dst-type` is really item",
}


@pytest.mark.parametrize("text", BAD, ids=range(len(BAD)))
def test_a_bad_schema_is_refused_with_its_file_and_key(tmp_path, text):
    (schema := Shop().write(tmp_path)).write_text(text)
    pq.write_table(pa.table({"id": ["x", "y"]}), tmp_path / "other.parquet")
    with pytest.raises(sagepipe.InputError, match=f"(?s)schema.yaml.*{BAD[text]}"):
        sagepipe.partition(schema=schema, out=tmp_path / "graph")


def test_unknown_types_and_relations_are_refused(tmp_path):
    graph, out = Shop().partition(tmp_path), tmp_path / "out"
    sagepipe.train(graph=graph, out=(model := tmp_path / "model"), dim=8, epochs=1, no_report=True)
    sagepipe.embed(graph=graph, model=model, out=(embeddings := tmp_path / "embeddings"))
    to_train, to_embed = {"graph": graph, "out": out}, {"graph": graph, "model": model, "out": out}
    for command, settings, message in [
        (
            sagepipe.train,
            to_train | {"target_type": "items"},
            "--target-type: .* has no 'items'. It has: item, tag, user",
        ),
        (sagepipe.train, to_train | {"relation": "buys"}, "--relation: .* It has: bought, follows, has"),
        (sagepipe.train, to_train | {"relation_fanouts": "{buys: [1, 1]}"}, "--relation-fanouts: .* has no 'buys'"),
        (sagepipe.train, to_train | {"relation_fanouts": "{has: [1]}"}, "gives has 1 layers"),
        (sagepipe.train, to_train | {"objective": "supervised", "target_type": "user"}, "has none for user"),
        (sagepipe.embed, to_embed | {"types": "user,shop"}, "--types: .* has no 'shop'"),
        (sagepipe.embed, to_embed | {"only": "1"}, "--only needs --type"),
        (sagepipe.embed, to_embed | {"types": "user", "predictions": True}, "--predictions are for item"),
        (sagepipe.similar, {"id": 1, "embeddings": embeddings}, "Choose one with --type"),
        (sagepipe.similar, {"id": 50, "embeddings": embeddings, "type": "tag"}, "has no tag '50'"),
    ]:
        with pytest.raises(sagepipe.InputError, match=message):
            command(**settings)


def test_two_kinds_of_id_that_overlap_point_to_types(tmp_path):
    bought = Shop().tables["bought"]
    pq.write_table(pa.table({"user_id": bought["src"], "item_id": bought["dst"]}), tmp_path / "orders.parquet")
    with pytest.raises(sagepipe.InputError, match="--src-type"):
        sagepipe.partition(
            edges=tmp_path / "orders.parquet", src_column="user_id", dst_column="item_id", out=tmp_path / "graph"
        )
