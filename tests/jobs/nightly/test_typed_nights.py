"""Nights of a typed graph: checks, feed and rotation for each type, and recommendations."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import sagepipe
from tests.graphs import write_tables
from tests.pipeline.helpers import manifest, train
from tests.typed import SIZES, Shop, assert_top_k, embed_types, vectors_by_type

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(two_parts, tmp_path_factory):
    graph = Shop().partition(folder := tmp_path_factory.mktemp("shop"), parts=2)
    for seed in (0, 1):
        train(graph, folder / f"model-{seed}", objective="link", epochs=6, seed=seed)
    return folder


def night(folder, shop, day, model, **settings):
    schema = shop.write(folder / "tables") if shop else folder / "tables" / "schema.yaml"
    result = sagepipe.nightly(schema=schema, model=model, root=folder / "root", date=f"2026-03-{day:02}", **settings)
    return result, folder / "root" / f"date=2026-03-{day:02}"


def feed(folder, node_type):
    return {row["id"]: row["change"] for row in pq.read_table(folder / "_changes" / f"type={node_type}").to_pylist()}


def test_feed_and_recommendations(models, tmp_path):
    early, shop, model = Shop(), Shop(), models / "model-0"
    early.keep("bought", early.tables["bought"]["src"] != 7)
    early.keep("follows", (early.tables["follows"]["src"] != 7) & (early.tables["follows"]["dst"] != 7))
    _, first = night(tmp_path, early, 1, model, recommend=5)
    assert feed(first, "tag") == dict.fromkeys(range(12), "new")
    del shop.tables["bought"]["split"]  # tonight's tables need no split
    result, second = night(tmp_path, shop, 2, model, recommend=5)
    assert (feed(second, "user")[7], feed(second, "tag"), result["changes"]["new"]) == ("new", {}, 1)
    assert {"drift of user", "feature_shift of item", "edge_change of has"} < set(result["checks"])
    z, expected = vectors_by_type(second), embed_types(models / "graph", model, tmp_path / "plain")
    for name in SIZES:
        np.testing.assert_allclose(z[name], expected[name], atol=1e-5)
    assert result["recommendations"]["ranked_by"] == manifest(model)["ranking"]["rule"]
    result, third = night(tmp_path, None, 3, model, recommend=5, keep=1)
    assert (feed(third, "user"), result["recommendations"]["rows"]) == ({}, 1000)
    assert sagepipe.info(tmp_path / "root", verify=True)["nights"] == ["2026-03-03"]
    sagepipe.recommend(graph=models / "graph", embeddings=tmp_path / "root", out=tmp_path / "top", k=5)
    assert_top_k(tmp_path / "top", z["user"] @ z["item"].T, Shop().bought(), 5)
    sagepipe.recommend(graph=models / "graph", embeddings=tmp_path / "root", model=model, out=tmp_path / "ranked", k=5)
    assert pq.read_table(tmp_path / "ranked")["dst"] == pq.read_table(third / "_recommendations")["dst"]


def test_a_new_models_rotation_keeps_users_and_items_comparable(models, tmp_path):
    _, first = night(tmp_path, Shop(), 1, models / "model-0")
    result, second = night(tmp_path, None, 2, models / "model-1")
    assert result["alignment"]["cosine_after"] > result["alignment"]["cosine_before"] + 0.2
    old, new, own = (
        vectors_by_type(first),
        vectors_by_type(second),
        embed_types(models / "graph", models / "model-1", tmp_path / "own"),
    )
    np.testing.assert_allclose(new["user"] @ new["item"].T, own["user"] @ own["item"].T, atol=1e-4)
    for name in SIZES:
        assert (old[name] * new[name]).sum() > (old[name] * own[name]).sum()
    aligned = embed_types(
        models / "graph", models / "model-1", tmp_path / "aligned", align_to=tmp_path / "root", types="tag"
    )
    np.testing.assert_allclose(aligned["tag"], new["tag"], atol=1e-5)


def test_a_small_relation_that_has_halved_holds_the_night_back(models, tmp_path):
    night(tmp_path, shop := Shop(), 1, models / "model-0")
    shop.keep("has", slice(0, None, 2))
    with pytest.raises(sagepipe.HeldBackError, match="edge_change of has"):
        night(tmp_path, shop, 2, models / "model-0")


def test_tables_of_another_shape_are_refused(models, trained, tmp_path):
    shop = Shop()
    with pytest.raises(sagepipe.InputError, match="was trained with no types"):
        night(tmp_path, shop, 1, trained / "model")
    del shop.schema["edges"]["has"]
    with pytest.raises(sagepipe.InputError, match=r"was trained with the relations .*has \(item to tag\)"):
        night(tmp_path, shop, 1, models / "model-0")
    with pytest.raises(sagepipe.InputError, match="Give that, in place of --edges"):
        sagepipe.nightly(edges=tmp_path / "tables" / "bought.parquet", model=models / "model-0", root=tmp_path / "root")


def test_a_model_of_one_relation_takes_its_edge_table_alone(tmp_path):
    edges = write_tables(tmp_path, {"id": [0]}, Shop().tables["bought"])["edges"]
    sagepipe.run(
        edges=edges, src_type="user", dst_type="item", edge_split_column="split", out=tmp_path / "out", dim=8, epochs=1
    )
    result = sagepipe.nightly(edges=edges, model=tmp_path / "out" / "model", root=tmp_path / "root", recommend=2)
    assert (result["types"], result["recommendations"]["rows"]) == ({"item": 120, "user": 200}, 400)
