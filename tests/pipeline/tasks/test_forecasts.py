"""Targets with a history: what the model learns from it, and how it is trained."""

import numpy as np
import pandas as pd
import pytest
import torch

import sagepipe
from partitioning.formats.types import NODE_TYPE
from pipeline.heads.labels import Numbers
from pipeline.runtime.process_group import ALONE
from pipeline.stores import Seeds
from pipeline.tasks.supervised import ForecastObjective
from pipeline.workflows.calibration import period_variance
from tests.pipeline.heads.test_heads import fitted
from tests.pipeline.helpers import assert_same_weights, manifest, train_until_its_first_checkpoint
from tests.timed import day

CUSTOMERS = 150
QUICK = {"target_type": "customer", "horizon": "10 days", "fanouts": "3", "batch_size": 64, "device": "cpu"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Each customer has about 200 order lines. The label is half of all that they have spent so far."""
    folder = tmp_path_factory.mktemp("shop")
    random = np.random.default_rng(0)
    shares = random.lognormal(size=CUSTOMERS)
    count = 200 * CUSTOMERS
    lines = pd.DataFrame(
        {
            "src": random.choice(CUSTOMERS, count, p=shares / shares.sum()),
            "dst": random.integers(20, size=count),
            "at": day(random.uniform(0, 120, count)).round("s"),
            "units": random.integers(1, 9, count),
            "price": random.lognormal(size=count),
        }
    )
    amounts = lines["units"] * lines["price"]
    rows = []
    for time in day(np.arange(30, 120, 10)):
        spent = amounts[lines["at"] < time].groupby(lines["src"]).sum()
        rows.append(pd.DataFrame({"id": spent.index, "time": time, "label": spent / 2}))
    pd.concat(rows).to_parquet(folder / "targets.parquet")
    columns = {"time_column": "at", "edge_feature_columns": "units,price"}
    sagepipe.partition(edges=lines, src_type="customer", dst_type="item", **columns, out=folder / "graph", parts=1)
    return QUICK | {"graph": folder / "graph", "targets": folder / "targets.parquet"}


def test_model_and_trees_learn_a_total_that_no_sample_shows(shop, tmp_path):
    result = sagepipe.train(**shop, out=tmp_path / "model", epochs=12)
    assert result["test"]["r2"] > 0.95
    assert result["test"]["total_ratio"] == pytest.approx(1, abs=0.05)
    assert result["baselines"]["trees"]["r2"] > 0.6
    assert any("units * price (sum" in name for name in manifest(tmp_path / "model")["importance"]["features"])


def test_a_resumed_run_ends_with_the_same_average(shop, tmp_path):
    settings = shop | {"epochs": 2, "dim": 16, "no_report": True}
    sagepipe.train(**settings, out=tmp_path / "unbroken")
    train_until_its_first_checkpoint(**settings, out=tmp_path / "resumed")
    sagepipe.train(**settings, out=tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")
    assert manifest(tmp_path / "resumed")["averages_weights"]
    assert manifest(tmp_path / "resumed")["label_scale"] == manifest(tmp_path / "unbroken")["label_scale"]


def test_without_history_a_run_is_made_from_what_it_was_before_that_flag(shop, tmp_path):
    sagepipe.train(**shop, out=tmp_path, history=False, epochs=1, max_steps=1, report=False)
    model = manifest(tmp_path)
    assert model["encodings"]["customer"]["history"] is None
    assert not {"--history", "--schedule", "--learning-rate", "--metric", "--patience"} & set(model["made_from"])


def test_the_last_row_counts_e_squared_times_as_much_as_the_first():
    times = torch.tensor([10.0, 15, 20], dtype=torch.float64)
    head, _ = fitted([1.0, 2.0, 6.0])
    seeds = Seeds(NODE_TYPE, torch.arange(3), times=times, labels=torch.full((3,), 9.0, dtype=torch.float64))
    z = torch.zeros(3, 8)
    weights = [ForecastObjective(times, ALONE).loss(head, z, seeds, one) for one in torch.eye(3)]
    weights = (torch.stack(weights) / head.loss(head(z), seeds.labels)).detach()
    np.testing.assert_allclose(weights, np.exp([0, 1, 2]) / np.exp([0, 1, 2]).mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("labels", "swing", "low", "high"),
    [
        (np.full(100, 13.0), 0, 1.29, 1.3),
        (10 + 300.0 * (np.arange(100) == 0), 0, 1.1, 1.2),
        (np.full(100, 13.0), 3, 1.05, 1.12),
        (np.full(100, 2.0), 0, 0.999, 1.001),
    ],
    ids=["growth", "one large order", "a season like earlier ones", "a holiday"],
)
def test_calibration_follows_only_a_sure_and_moderate_change(labels, swing, low, high):
    head, _ = fitted([5.0, 15.0])
    months = np.arange(12.0)
    variance = period_variance(months, 10 + swing * (-1) ** months, ALONE)
    head.calibrate(Numbers().scores(np.full(100, 10.0), labels), torch.from_numpy(labels), variance, ALONE)
    assert low < float(head.predict(torch.zeros(1, 1))) / 10 < high
