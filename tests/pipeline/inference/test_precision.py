"""Sums over 16-bit rows stay within the documented 1e-4 of the formula, and --precision float32 turns them off."""

import numpy as np
import pytest

import sagepipe
from pipeline.inference import layerwise
from tests.pipeline.helpers import Sample, embed, train


@pytest.mark.parametrize("aggregator", ["mean", "gcn"])
@pytest.mark.parametrize("features", [9, 41])
def test_rounded_rows_stay_close_even_beside_outliers(tmp_path, monkeypatch, aggregator, features):
    sample, model = Sample(nodes=2000, edges=6000, features=features), tmp_path / "model"
    train(sample.partition(tmp_path / "training"), model, aggregator=aggregator, dim=32)
    sample.x[:20, 3] *= 1000
    graph, formula = sample.partition(tmp_path), sample.formula(model)
    unrounded = embed(graph, model, tmp_path / "small")["embedding"]
    monkeypatch.setattr(layerwise, "_QUANTIZED_EDGES", 0)
    monkeypatch.setattr(layerwise, "_QUANTIZED_DEGREE", 0)
    rounded = embed(graph, model, tmp_path / "auto")["embedding"]
    np.testing.assert_allclose(rounded, formula, rtol=0, atol=1e-4)
    assert not np.array_equal(rounded, unrounded)
    np.testing.assert_array_equal(embed(graph, model, tmp_path / "wide", precision="float32")["embedding"], unrounded)
    with pytest.raises(sagepipe.InputError, match="--precision was the default"):
        embed(graph, model, tmp_path / "auto", precision="float32")
