"""A baseline's rows are thinned so that a rare class keeps its examples."""

import numpy as np
import pytest
import torch

from partitioning.formats.graph import TEST, TRAIN
from pipeline.heads.labels import Classes
from pipeline.reports.probe import probe_of
from pipeline.tasks.labels import Labels


def test_a_rare_class_keeps_its_rows_and_the_probabilities_their_level():
    random = np.random.default_rng(0)
    rare = random.random(40_000) < 0.004
    x = (random.normal(size=40_000) + 2.5 * rare)[:, None]
    split = np.where(np.arange(40_000) < 20_000, TRAIN, TEST)
    labels = Labels(Classes([False, True], False, 1), torch.tensor(rare).int(), torch.tensor(split))
    nodes, probe = probe_of(labels, 500, 20_000)
    trained_on = probe.truth[probe.split == TRAIN]
    assert (len(trained_on), trained_on.sum()) == (500, rare[:20_000].sum())
    assert probe.class_factors[trained_on].sum() == pytest.approx(20_000)
    # Probabilities that were left at the thinned shares would flag some 3% of the nodes.
    assert probe.score_vectors(x[nodes])["micro_f1"] > 0.994
    assert probe.score_guesses(0)["random"]["micro_f1"] > 0.98
