"""Labels on edges give on GPUs what they give on a CPU."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from tests.gpu.test_jobs import PLACES, on_gpus
from tests.pipeline.helpers import manifest
from tests.pipeline.tasks.test_pairs import LABELLED, SMALL, ratings


@pytest.mark.parametrize("timed", [True, False])
def test_train_and_predict(tmp_path, full, workers, timed):
    rows = ratings(150, 30)
    graph = tmp_path / "graph"
    sagepipe.partition(edges=rows, time_column="at" if timed else None, out=graph, **LABELLED)
    settings = SMALL | {"precision": "float32", "epochs": 2, "id_embeddings": "off"}
    model = tmp_path / "cpu"
    expected = sagepipe.train(graph=graph, out=model, device="cpu", **settings)
    sagepipe.embed(graph=graph, model=model, predictions=True, device="cpu", out=tmp_path / "scores")
    turn = 2 * (workers - 1) if timed else 2 * workers - 2 + (workers > 1)
    for placement, store in PLACES if full else [PLACES[turn]]:
        machine = {"device": "cuda", "workers": workers, "placement": placement, "store": store}
        out = tmp_path / f"{placement}-{store}"
        with on_gpus(workers):
            found = sagepipe.train(graph=graph, out=out / "model", **settings | machine)
            sagepipe.embed(graph=graph, model=model, predictions=True, out=out / "scores", **machine)
        assert manifest(out / "model")["cuda_graph"] == (store == "replicated")
        assert found["losses"] == pytest.approx(expected["losses"], abs=5e-4)
        scores = [pd.read_parquet(folder / "scores")["score"] for folder in (out, tmp_path)]
        np.testing.assert_allclose(*scores, atol=1e-4)
