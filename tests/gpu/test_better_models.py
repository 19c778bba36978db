"""The residual recipe, label inputs and the report's analyses on GPUs give what they give on a CPU."""

import numpy as np
import pytest

from pipeline.config.recipes import RESIDUAL
from tests.gpu.test_jobs import PLACES, on_gpus
from tests.pipeline.helpers import Sample, embed, manifest, train

SETTINGS = RESIDUAL | {"label_inputs": True, "sampler": "keyed", "precision": "float32", "no_report": False}


def test_train_and_embed(tmp_path, full, workers):
    sample = Sample(features=3)
    sample.labels = sample.labels == 0
    graph, settings = sample.partition(tmp_path), SETTINGS | {"dim": 16, "fanouts": "4,3", "batch_size": 64}
    expected = train(graph, model := tmp_path / "cpu", **settings)
    vectors = embed(graph, model, tmp_path / "vectors")["embedding"]
    for where, store in PLACES if full else [PLACES[3 * (workers - 1)]]:
        machine, out = (
            {"device": "cuda", "workers": workers, "placement": where, "store": store},
            tmp_path / f"{where}-{store}",
        )
        with on_gpus(workers):
            found = train(graph, out / "model", **settings | machine)
            np.testing.assert_allclose(embed(graph, model, out / "vectors", **machine)["embedding"], vectors, atol=1e-4)
        assert manifest(out / "model")["cuda_graph"] == (store == "replicated")
        assert found["losses"] == pytest.approx(expected["losses"], abs=2e-4)
        assert found["baselines"]["trees"] == pytest.approx(expected["baselines"]["trees"], abs=0.05)
        for kind, ranked in manifest(model)["importance"].items():
            assert manifest(out / "model")["importance"][kind] == pytest.approx(ranked, abs=0.01)
