"""Archives in each published layout, served on loopback."""

import functools
import gzip
import http.server
import io
import json
import threading
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import sagepipe
from benchmarks.archives import write_reddit
from partitioning.datasets.convert import DATASETS
from tests.graphs import shared


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The path of the archive that every data set's URL now leads to."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, (_, layout) in list(DATASETS.items()):
            monkeypatch.setitem(DATASETS, name, (f"http://127.0.0.1:{server.server_port}/archive.zip", layout))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield tmp_path / "archive.zip"
        server.shutdown()


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def saved(save, *args, **kwargs):
    save(buffer := io.BytesIO(), *args, **kwargs)
    return buffer.getvalue()


def converted(name, out="out", **settings):
    sagepipe.dataset(name, out=out, **settings)
    return pq.read_table(f"{out}/nodes").to_pydict(), pq.read_table(f"{out}/edges").to_pydict()


def test_reddit(served):
    data = {
        "feature": np.eye(3),
        "label": [4.0, 0, 4],
        "node_types": [1, 3, 2],
        "node_ids": np.array(["a", "b", 1], object),
    }
    graph = scipy.sparse.coo_matrix(([1, 1], ([0, 2], [2, 1])), (3, 3))
    write_zip(
        served, {"reddit_data.npz": saved(np.savez, **data), "reddit_graph.npz": saved(scipy.sparse.save_npz, graph)}
    )
    nodes = {"id": [0, 1, 2], "features": np.eye(3).tolist(), "label": [4, 0, 4], "split": ["train", "test", "val"]}
    assert converted("reddit") == (nodes, {"src": [0, 2], "dst": [2, 1]})
    served.unlink()
    assert converted("reddit", "from-the-cache")[0] == nodes


def test_the_reddit_recipe(served):
    write_reddit(served, 500, 4000, 8)
    sagepipe.dataset("reddit", out="reddit")
    config = Path(__file__).parents[3] / "recipes" / "paper.yaml"
    result = sagepipe.run(nodes="reddit/nodes", edges="reddit/edges", out="out", config=config, parts=1, no_report=True)
    assert (len(result["train"]["losses"]), result["embed"]["nodes"]) == (10, 500)


def test_ppi(served):
    files = {}
    for number, split in enumerate(["train", "valid", "test"]):
        files[f"{split}_feats.npy"] = saved(np.save, np.full((2, 2), number))
        files[f"{split}_labels.npy"] = saved(np.save, np.array([[1.0, 0, 1], [0, 0, 0]]))
        files[f"{split}_graph.json"] = json.dumps(
            {"nodes": [{"id": 0}, {"id": 1}], "links": [{"source": 1, "target": 0}]}
        )
    write_zip(served, files)
    nodes, edges = converted("ppi")
    assert edges == {"src": [1, 3, 5], "dst": [0, 2, 4]}
    assert (nodes["id"], nodes["label"], nodes["features"][4]) == ([*range(6)], [[0, 2], []] * 3, [2, 2])
    assert nodes["split"] == ["train", "train", "val", "val", "test", "test"]


@pytest.mark.parametrize(("name", "scheme"), [("arxiv", "time"), ("products", "sales_ranking")])
def test_ogb(served, name, scheme):
    files = {"raw/edge": "0,1\n3,2\n", "raw/node-feat": "1,0.5\n2,0\n3,0\n4,-1e-1\n", "raw/node-label": "5\n6\n5\n0\n"}
    files |= {
        f"split/{scheme}/{split}": rows for split, rows in {"train": "3\n0\n", "valid": "1\n", "test": "2\n"}.items()
    }
    write_zip(served, {f"{name}/{path}.csv.gz": gzip.compress(text.encode()) for path, text in files.items()})
    nodes, edges = converted(f"ogbn-{name}")
    assert (nodes["label"], nodes["split"]) == ([5, 6, 5, 0], ["train", "val", "test", "train"])
    np.testing.assert_allclose(nodes["features"], [[1, 0.5], [2, 0], [3, 0], [4, -0.1]], rtol=1e-6)
    assert edges == {"src": [0, 3], "dst": [1, 2]}


def test_cora_from_its_real_files(tmp_path):
    cora = shared("cora")
    nodes, edges = converted("cora", tmp_path / "out", from_=Path(cora["nodes"]).parent / "raw")
    known = pq.read_table(cora["nodes"]).to_pydict()
    ours, theirs = (sorted(zip(t["id"], t["label"], t["features"], strict=True)) for t in (nodes, known))
    assert ours == theirs
    assert len(edges["src"]) == 5429
    assert (edges["src"][0], edges["dst"][0]) == (1033, 35)  # the file's first line is 35, 1033


def test_what_is_absent_cut_off_pickled_or_another_set_is_refused(served):
    with pytest.raises(sagepipe.SagepipeError, match=r"Cannot download.*404.*--from"):
        sagepipe.dataset("reddit", out="out")
    write_zip(served, {"reddit_data.npz": saved(np.savez, label=np.array([print], object))})
    for name, message in {"reddit": "allow_pickle=False", "ppi": "has no train_feats.npy"}.items():
        with pytest.raises(sagepipe.InputError, match=message):
            sagepipe.dataset(name, out=name, from_=served)
    served.write_bytes(served.read_bytes()[:50])
    with pytest.raises(sagepipe.InputError, match="cut off"):
        sagepipe.dataset("reddit", out="out")
    assert not list(Path().glob("*/_manifest.json"))


def test_tables_are_not_reused_once_their_archive_has_changed(served):
    def write_cora(cited):
        write_zip(served, {"cora.content": "1\t0\ta\n2\t1\tb\n3\t1\tb\n", "cora.cites": f"{cited}\t1\n"})

    write_cora(2)
    assert converted("cora", from_=served)[1] == converted("cora", from_=served)[1] == {"src": [1], "dst": [2]}
    write_cora(3)
    with pytest.raises(sagepipe.InputError, match="another copy of the data set"):
        converted("cora", from_=served)
