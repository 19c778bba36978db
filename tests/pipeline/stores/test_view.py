"""What training may not see."""

import numpy as np
import pytest
import torch

from tests.pipeline.helpers import Sample, assert_same_weights, train, weights


@pytest.mark.parametrize("sampler", ["dgl", "keyed"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"degree_features": True, "aggregator": "lstm"},
        {"objective": "both", "walk_loss": "paper"},
        {"objective": "unsupervised"},
    ],
    ids=str,
)
def test_inductive_training_learns_nothing_of_validation_and_test_nodes(graph, tmp_path, sampler, settings):
    sample = Sample()
    hidden = sample.split != "train"
    sample.x[hidden], sample.labels[hidden] = 1000, 7
    touched = hidden[sample.src] | hidden[sample.dst]
    sample.src[touched], sample.dst[touched] = hidden.argmax(), np.arange(touched.sum()) % 300
    changed = sample.partition(tmp_path)
    for name, each in {"true": graph, "changed": changed}.items():
        train(each, tmp_path / name, inductive=True, epochs=1, batch_size=64, sampler=sampler, **settings)
    assert_same_weights(tmp_path / "true", tmp_path / "changed")
    train(changed, tmp_path / "seen", epochs=1, batch_size=64, sampler=sampler, **settings)
    assert not torch.equal(*(weights(tmp_path / name)["layers.0.fc_self.weight"] for name in ("true", "seen")))
