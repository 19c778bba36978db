"""`run` and `nightly` pass data from stage to stage in memory, which must change no result."""

import numpy as np
import pytest

import sagepipe
from partitioning.formats.inventory import Inventory
from partitioning.io import handover
from pipeline.inference.layerwise import LayerwiseInference
from tests.graphs import communities, read_embeddings, write_tables
from tests.pipeline.helpers import manifest
from tests.timed import Bank
from tests.typed import Shop

pytestmark = pytest.mark.usefixtures("two_parts")

QUICK = {"dim": 16, "epochs": 1, "device": "cpu", "no_report": True}


def plain(folder):
    return write_tables(folder, *communities())


def calls_of(monkeypatch, owner, method):
    """Returns a list that gets the first argument of each call."""
    calls, original = [], getattr(owner, method)

    def recording(self, first, *rest):
        calls.append(first)
        return original(self, first, *rest)

    monkeypatch.setattr(owner, method, recording)
    return calls


CASES = {
    "labels": (plain, {}),
    "unseen nodes, in three layers": (plain, {"inductive": True, "fanouts": "5,5,5", "degree_features": True}),
    "held-out edges": (plain, {"objective": "unsupervised"}),
    "types and id vectors": (lambda folder: {"schema": Shop().write(folder)}, {"objective": "link"}),
    "times and edge features": (
        lambda folder: {"schema": Bank().write(folder)},
        {"objective": "link", "relation": "paid"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_run_writes_what_the_three_commands_do(tmp_path, case):
    write, settings = CASES[case]
    tables, apart = write(tmp_path), tmp_path / "apart"
    sagepipe.run(**tables, out=tmp_path / "run", cache_dir=tmp_path / "cache", **QUICK | settings)
    sagepipe.partition(**tables, out=apart / "graph")
    common = {"graph": apart / "graph", "cache_dir": apart / "cache"}
    sagepipe.train(**common, out=apart / "model", **QUICK | settings)
    sagepipe.embed(**common, model=apart / "model", out=apart / "embeddings", device="cpu")
    assert manifest(tmp_path / "run/model")["fingerprint"] == manifest(apart / "model")["fingerprint"]
    for file in manifest(apart / "embeddings")["contents"]:
        ids, vectors = read_embeddings(tmp_path / "run/embeddings" / file)
        expected_ids, expected = read_embeddings(apart / "embeddings" / file)
        assert ids == expected_ids
        np.testing.assert_allclose(vectors, expected, atol=1e-6)


def test_run_computes_the_hidden_layer_once(tmp_path, monkeypatch):
    depths = calls_of(monkeypatch, LayerwiseInference, "_hidden_layer")
    sagepipe.run(**plain(tmp_path), out=tmp_path / "out", **QUICK)
    assert depths == [0]


def test_a_night_reads_its_shards_back_only_without_room(tmp_path, monkeypatch):
    tables = plain(tmp_path)
    sagepipe.run(**tables, out=tmp_path / "out", **QUICK)
    read, shards_read, vectors = calls_of(monkeypatch, Inventory, "read"), [], []
    monkeypatch.setattr("jobs.nightly.builder.InputInspector", lambda *_: 1 / 0)  # the checks read some again
    monkeypatch.setattr("jobs.nightly.builder.feature_shift", lambda *_: None)
    for name, share in {"room": 0.1, "none": 0.0}.items():
        monkeypatch.setattr(handover, "_SHARE_OF_MEMORY", share)
        night = {"model": tmp_path / "out/model", "root": tmp_path / name, "device": "cpu", **tables}
        with pytest.raises(ZeroDivisionError):
            sagepipe.nightly(**night, cache_dir=tmp_path / f"cache-{name}")
        shards_read.append({file.partition("/")[0] for file in read if "shard-" in file})
    assert shards_read == [set(), {"nodes", "edges"}]
    monkeypatch.undo()
    for name in ("room", "none"):
        result = sagepipe.nightly(**night | {"root": tmp_path / name})
        vectors.append(read_embeddings(result["path"])[1])
    np.testing.assert_array_equal(*vectors)


def test_nothing_is_kept_beyond_the_limit_or_the_block():
    with handover.keeping(memory_gb=1e-6):
        handover.offer("first", "a", 60)
        handover.offer("second", "b", 60)
        assert (handover.take("first"), handover.get("second")) == ("a", None)
        handover.offer("third", "c", 60)
        assert handover.get("third") == "c"
    handover.offer("fourth", "d", 0)
    assert handover.get("third") is None and handover.get("fourth") is None
