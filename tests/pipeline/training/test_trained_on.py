"""--init-from scores a model on nothing that it, or a model before it, was trained on."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from pipeline.tasks import trained_keys
from tests.pipeline.helpers import Sample, embed, manifest, on, train
from tests.timed import day

ONE_EPOCH = {"epochs": 1, "fanouts": "3"}


def with_split(folder, split):
    sample = Sample()
    sample.split = split
    return sample.partition(folder, parts=2)


@pytest.mark.parametrize("most_keys", [1 << 18, 64])
def test_a_redrawn_split_is_refused_all_down_a_chain(tmp_path, monkeypatch, most_keys):
    monkeypatch.setattr(trained_keys, "MOST_KEYS", most_keys)
    thirds = np.arange(300) // 100
    first = with_split(tmp_path / "a", np.array(["train", "val", "test"])[thirds])
    second = with_split(tmp_path / "b", np.array([None, "train", "test"])[thirds])
    third = with_split(tmp_path / "c", np.array(["test", "train", "val"])[thirds])
    train(first, tmp_path / "first", **ONE_EPOCH)
    train(second, tmp_path / "second", **ONE_EPOCH, init_from=tmp_path / "first")
    with pytest.raises(sagepipe.InputError, match="trained on 100% of the test labels"):
        train(third, tmp_path / "third", **ONE_EPOCH, init_from=tmp_path / "second")


def test_a_few_nodes_that_were_trained_on_are_left_out_on_any_workers(graph, model, tmp_path):
    sample = Sample()
    moved = (sample.split == "train") & (np.arange(300) < 40)
    later = with_split(tmp_path, np.where(moved, "test", sample.split))
    with on(2):
        result = train(later, tmp_path / "next", epochs=1, init_from=model, store="partitioned")
    right = embed(later, tmp_path / "next", tmp_path / "out", predictions=True)["prediction"] == sample.labels
    assert result["test"]["micro_f1"] == pytest.approx(right[sample.split == "test"].mean())
    assert (
        manifest(tmp_path / "next")["contents"]["trained_on.safetensors"]
        == (manifest(model)["contents"]["trained_on.safetensors"])
    )


def test_targets_may_move_forward_in_time_but_not_back(tmp_path):
    random = np.random.default_rng(0)
    edges = pd.DataFrame({"src": random.integers(50, size=900), "dst": random.integers(50, size=900)})
    sagepipe.partition(edges=edges.assign(at=day(np.arange(900) // 9)), time_column="at", out=tmp_path / "graph")

    def weekly(name, weeks, ids=range(50), **settings):
        rows = pd.DataFrame([(node, day(7 * week)) for week in weeks for node in ids], columns=["id", "time"])
        rows["label"] = random.random(len(rows)) < 0.5
        return train(tmp_path / "graph", tmp_path / name, targets=rows, horizon="7 days", **ONE_EPOCH | settings)

    weekly("first", range(1, 9), range(25))
    assert weekly("second", range(1, 10), range(25), init_from=tmp_path / "first")["test"]
    for name, ids in {"same ids": range(25), "other ids": range(25, 50)}.items():
        with pytest.raises(sagepipe.InputError, match="Hold out only rows that come after"):
            weekly(name, range(1, 6), ids, init_from=tmp_path / "second")


@pytest.mark.parametrize("times", [{}, {"time_column": "at"}], ids=str)
def test_held_out_edges_may_grow_but_not_be_redrawn(tmp_path, times):
    random = np.random.default_rng(0)
    edges = pd.DataFrame({"src": random.integers(200, size=1200), "dst": random.integers(200, size=1200)})
    edges["at"] = np.arange(1200)
    settings = times | ONE_EPOCH | {"src_type": "user", "dst_type": "item", "dim": 4, "no_report": True, "parts": 1}
    sagepipe.run(edges=edges[:1000], out=tmp_path / "first", **settings)
    sagepipe.run(edges=edges, out=tmp_path / "grown", init_from=tmp_path / "first" / "model", **settings)
    edges["part"] = np.repeat(["train", "val", "test"], [800, 200, 200])
    settings |= {"init_from": tmp_path / "grown" / "model", "edge_split_column": "part"}
    with pytest.raises(sagepipe.InputError, match=r"trained on (8|9|10)[0-9]% of the validation edges"):
        sagepipe.run(edges=edges, out=tmp_path / "redrawn", **settings)


@pytest.mark.parametrize("most_keys", [1 << 18, 64])
def test_a_later_graph_never_marks_a_trained_node_as_test(tmp_path, monkeypatch, most_keys):
    monkeypatch.setattr(trained_keys, "MOST_KEYS", most_keys)
    thirds = np.arange(300) // 100
    first = with_split(tmp_path / "a", np.array(["train", "val", "test"])[thirds])
    second = with_split(tmp_path / "b", np.array(["test", "train", "test"])[thirds])
    train(first, tmp_path / "model", **ONE_EPOCH)
    splits = []
    for graph in (first, second):
        sagepipe.embed(graph=graph, model=tmp_path / "model", out=tmp_path / "out", predictions=True, overwrite=True)
        splits.append(pd.read_parquet(tmp_path / "out").set_index("id")["split"].sort_index())
    assert splits[0].value_counts().tolist() == [100] * 3
    assert set(splits[0][splits[1] == "test"]) == {"test"}
