"""Scaling and degree features."""

import numpy as np
import pytest
import torch

import sagepipe
from tests.graphs import write_tables
from tests.pipeline.helpers import Sample, train, weights


def test_constant_and_almost_always_zero_columns_scale_safely(tmp_path):
    sample = Sample(nodes=2000)
    sample.x[:, 3:] = [0, 0.1, 1e12, 0, 0, 0]
    sample.x[7, 6:] = [1, 1e9, 1e-9]
    result = train(sample.partition(tmp_path), tmp_path / "model", epochs=8)
    tensors = weights(tmp_path / "model")
    scaled = (torch.from_numpy(sample.x) - tensors["input.mean"]) / tensors["input.scale"]
    assert scaled[:, 3:6].abs().max() < 1e-5
    assert scaled[:, 6:].abs().amax(0).tolist() == pytest.approx([1, 1, 1], abs=0.01)
    assert result["test"]["micro_f1"] > 0.6


@pytest.mark.parametrize("own", [False, True])
def test_degree_features_tell_busy_nodes_from_others(tmp_path, said, own):
    sample = Sample(nodes=900, edges=3000)
    busy = np.bincount([*sample.src, *sample.dst], minlength=900) >= 8
    nodes = {"id": np.arange(900), "label": busy} | ({"features": sample.x} if own else {})
    tables = write_tables(tmp_path, nodes, {"src": sample.src, "dst": sample.dst})
    result = sagepipe.run(**tables, out=tmp_path / "out", degree_features=own, epochs=10, batch_size=64, dim=16)
    assert result["train"]["test"]["roc_auc"] > 0.95
    assert ("node degrees are used instead" in said.text) != own
