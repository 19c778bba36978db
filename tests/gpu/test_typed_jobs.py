"""Typed graphs, id vectors, link prediction and `recommend` on GPUs give what they give on a CPU."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from tests.gpu.test_jobs import PLACES, SMALL, on_gpus
from tests.pipeline.helpers import manifest, train
from tests.typed import Shop, assert_top_k, embed_types

CASES = {
    "labels": {},
    "labels, captured": {"id_embeddings": "off"},
    "link": {"objective": "link", "id_embeddings": "on"},
    "link, captured": {"objective": "link", "id_embeddings": "off"},
    "directed link": {"objective": "link", "relation": "follows", "id_embeddings": "off"},
    "walks, captured": {"objective": "unsupervised", "id_embeddings": "off"},
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop().partition(tmp_path_factory.mktemp("shop"))


@pytest.mark.parametrize("case", CASES)
def test_train_and_embed(shop, tmp_path, full, workers, case):
    settings, captured = SMALL | CASES[case], "captured" in case
    expected = train(shop, tmp_path / "cpu", **settings)
    written = embed_types(shop, tmp_path / "cpu", tmp_path / "cpu-out")
    turn = 2 * (workers - 1) if captured else (list(CASES).index(case) + workers - 1) % len(PLACES)
    for where, store in PLACES if full else [PLACES[turn]]:
        machine, out = (
            {"device": "cuda", "workers": workers, "placement": where, "store": store},
            tmp_path / f"{where}-{store}",
        )
        with on_gpus(workers):
            found = train(shop, out / "model", **settings, **machine)
            again = embed_types(shop, tmp_path / "cpu", out / "out", **machine)
        ids_on_one_gpu = case in ("labels", "link") and workers == 1 and where == "device"
        assert manifest(out / "model")["cuda_graph"] == (store == "replicated" and (captured or ids_on_one_gpu))
        assert found["losses"] == pytest.approx(expected["losses"], abs=2e-4)
        assert found["test"] == pytest.approx(expected["test"], abs=0.02)
        for name, rows in written.items():
            np.testing.assert_allclose(again[name], rows, atol=1e-5)


def test_mixed_precision_and_recommend(shop, tmp_path, workers):
    machine = {"device": "cuda", "workers": workers}
    with on_gpus(workers):
        result = train(
            shop,
            tmp_path / "model",
            objective="link",
            id_embeddings="on",
            epochs=1,
            sampler="keyed",
            no_report=False,
            **machine,
        )
        z = embed_types(shop, tmp_path / "model", tmp_path / "out")
        sagepipe.recommend(graph=shop, embeddings=tmp_path / "out", out=tmp_path / "top", **machine)
        ranked = {"graph": shop, "embeddings": tmp_path / "out", "model": tmp_path / "model"}
        sagepipe.recommend(**ranked, out=tmp_path / "ranked", **machine)
    sagepipe.recommend(**ranked, out=tmp_path / "ranked on a cpu", device="cpu")
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(tmp_path / name) for name in ("ranked", "ranked on a cpu")), atol=1e-4
    )
    assert result["test"]["recall_at_20"] > 2 * result["baselines"]["popularity"]["recall_at_20"]
    assert_top_k(tmp_path / "top", z["user"] @ z["item"].T, Shop().bought(), 20)


def test_dgls_sampler(shop, tmp_path, dgl_build):
    settings = SMALL | {"fanouts": "60,60", "epochs": 1}
    found = train(shop, tmp_path / "gpu", **settings | {"sampler": "dgl"}, device="cuda", workers=1)
    assert found["losses"] == pytest.approx(train(shop, tmp_path / "cpu", **settings)["losses"], abs=2e-4)
