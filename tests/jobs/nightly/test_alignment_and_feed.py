"""The feed, the rotation and `--init-from`."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.linalg import orthogonal_procrustes

import sagepipe
from benchmarks.nights import downstream_scores, live_a_week
from partitioning.construct import plan
from tests.graphs import communities, read_embeddings, shared, write_tables
from tests.pipeline.helpers import QUICK, manifest, train, weights


def replay(index, night, threshold):
    """Applies a night's feed to a vector index, which must then be within the threshold of all of the night."""
    tonight = dict(zip(*read_embeddings(night["path"]), strict=True))
    for row in pq.read_table(f"{night['path']}/_changes").to_pylist():
        assert (row["id"] in index) == (row["change"] != "new")
        index.pop(row["id"], None)
        if row["change"] != "gone":
            index[row["id"]] = tonight[row["id"]]
    assert index.keys() == tonight.keys()
    assert max(1 - index[node] @ vector for node, vector in tonight.items()) <= threshold + 1e-5


@pytest.mark.parametrize("name", ["generated", pytest.param("photo", marks=pytest.mark.long), "facebook"])
def test_seven_nights(tmp_path, full, name):
    if name == "facebook" and not full:
        pytest.skip("it runs with --full")
    if name == "generated":
        urls = write_tables(tmp_path, *communities(1500, 6000, features=30, classes=6))
    else:
        urls = shared(name)
    tables = Path(urls["nodes"]).parent
    index = {}
    epochs = 5 if name == "generated" else 1
    nights = live_a_week(tables, tmp_path, continued=False, epochs=epochs, dim=64, no_report=True)
    for day, night in enumerate(nights):
        rotation = np.load(f"{night['path']}/_rotation.npy") if day >= 4 else np.eye(64)
        (ids, vectors), (fresh_ids, fresh) = read_embeddings(night["path"]), read_embeddings(night["fresh"])
        assert ids == fresh_ids
        np.testing.assert_allclose(vectors, fresh @ rotation, atol=1e-5)
        assert (night["follows"], night["space"]) == (nights[day - 1]["date"] if day else None, nights[0]["model"])
        assert day in (0, 4) or 0 < min(night["changes"].values()) <= max(night["changes"].values()) < len(ids) / 3
        replay(index, night, 0.01)
    first, rotated, not_rotated = downstream_scores(
        tables, nights[0]["path"], [nights[0]["path"], nights[4]["path"], nights[4]["fresh"]]
    )
    assert rotated >= first - 0.02 > not_rotated


def test_small_moves_add_up_whatever_the_number_of_shards(lake, monkeypatch):
    index, moved = {}, []
    for day, shard_bytes in enumerate([10**6, 20_000, 12_000, 10**6, 5000, 20_000], 1):
        monkeypatch.setattr(plan, "SHARD_BYTES", shard_bytes)
        lake.nodes["features"] += 0.03
        lake.write()
        night = lake.night(day, move_threshold=0.004)
        replay(index, night, 0.004)
        moved.append(night["changes"]["moved"])
    assert moved[1] < 30 < sum(moved)


def test_the_rotation_is_procrustes_and_embed_applies_it(lake, trained, tmp_path):
    before = read_embeddings(lake.night(1)["path"])[1]
    train(trained / "graph", model := tmp_path / "model", seed=1, epochs=20)
    common = {"graph": trained / "graph", "model": model, "predictions": True}
    with pytest.raises(sagepipe.InputError, match="no rotation for it"):
        sagepipe.embed(**common, out=tmp_path / "aligned", align_to=lake.root)
    night = lake.night(2, model=model, predictions=True)
    sagepipe.embed(**common, out=tmp_path / "plain")
    sagepipe.embed(**common, out=tmp_path / "aligned", align_to=lake.root)
    plain, aligned, published = (
        read_embeddings(path)[1] for path in (tmp_path / "plain", tmp_path / "aligned", night["path"])
    )
    np.testing.assert_allclose(published, plain @ orthogonal_procrustes(plain.astype(float), before)[0], atol=1e-3)
    np.testing.assert_allclose(aligned, published, atol=1e-6)
    assert night["alignment"]["cosine_after"] == pytest.approx((published * before).sum(1).mean(), abs=1e-4)
    assert manifest(tmp_path / "aligned")["space"] == night["space"] != manifest(tmp_path / "plain")["space"]
    columns = ["id", "prediction", "probabilities"]
    assert pq.read_table(night["path"], columns=columns) == pq.read_table(tmp_path / "plain", columns=columns)


def test_a_model_of_another_width_needs_force_and_starts_a_new_space(lake, trained, tmp_path):
    first = lake.night(1)
    train(trained / "graph", model := tmp_path / "model", dim=8)
    with pytest.raises(sagepipe.HeldBackError, match="width"):
        lake.night(2, model=model)
    night = lake.night(2, model=model, force=True)
    assert (night["changes"]["moved"], night["space"] != first["space"]) == (600, True)


def test_init_from_goes_on_from_the_weights_in_their_shape(trained, tmp_path):
    common = {"graph": trained / "graph", "init_from": trained / "model", "epochs": 1, "no_report": True}
    sagepipe.train(**common, out=tmp_path / "model", learning_rate=1e-9)
    for name, tensor in weights(trained / "model").items():
        np.testing.assert_allclose(weights(tmp_path / "model")[name], tensor, atol=1e-6)
    with pytest.raises(sagepipe.InputError, match="has --dim 16, not 256"):  # the default, but it was asked for
        sagepipe.train(**common, out=tmp_path / "other", dim=256)
    sagepipe.train(**common, out=tmp_path / "few", fanouts="2,2")
    sagepipe.train(**common | {"init_from": tmp_path / "few"}, out=tmp_path / "many", fanouts="25,10")
    assert manifest(tmp_path / "many")["settings"]["fanouts"] == [25, 10]


def test_a_column_that_was_given_by_position_is_remembered_by_name(tmp_path):
    nodes, edges = communities()
    columns = {"id": nodes["id"], "a": nodes["features"][:, 0], "b": nodes["features"][:, 1], "label": nodes["label"]}
    sagepipe.run(**write_tables(tmp_path, columns, edges), out=tmp_path / "out", feature_columns="2,3", **QUICK)
    swapped = write_tables(tmp_path, {name: columns[name] for name in ("id", "b", "a")}, edges)
    night = sagepipe.nightly(**swapped, model=tmp_path / "out/model", root=tmp_path / "root")
    np.testing.assert_array_equal(read_embeddings(night["path"])[1], read_embeddings(tmp_path / "out/embeddings")[1])
    sagepipe.partition(**swapped, out=tmp_path / "graph", feature_columns="2,3")
    with pytest.raises(sagepipe.InputError, match="column 2 was 'a' in training, and is 'b'"):
        sagepipe.embed(graph=tmp_path / "graph", model=tmp_path / "out/model", out=tmp_path / "e")
