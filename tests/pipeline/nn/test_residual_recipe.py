"""The flags of the residual recipe."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score

import sagepipe
from pipeline.config.recipes import RESIDUAL
from pipeline.config.settings import TrainSettings
from pipeline.runtime.process_group import ALONE
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from tests.graphs import write_tables
from tests.pipeline.helpers import (
    Sample,
    assert_same_weights,
    embed,
    manifest,
    new_model,
    on,
    train,
    train_until_its_first_checkpoint,
    weights,
)
from tests.typed import SIZES, Shop, embed_types

RECIPE = RESIDUAL | {"dim": 16, "sampler": "keyed", "precision": "float32"}


@pytest.mark.parametrize("aggregator", ["mean", "pool"])
def test_embeddings_are_the_documented_formula(graph, tmp_path, aggregator):
    result = train(graph, model := tmp_path / "model", **RECIPE | {"degree_features": False}, aggregator=aggregator)
    sample, tensors, dgl = Sample(), weights(model), sagepipe.import_dgl()
    codes = [
        np.interp(column, knots[at : at + 2], [0, 1])
        for column, knots in zip(sample.x.T, manifest(model)["encoding"]["quantiles"], strict=True)
        for at in range(16)
    ]
    assert np.mean(codes[7] == 1) == pytest.approx(0.5, abs=0.01)
    h = (torch.tensor(np.column_stack([sample.x, *codes])).float() - tensors["input.mean"]) / tensors["input.scale"]
    for depth in range(2):
        layer, prefix = dgl.nn.SAGEConv(h.shape[1], 16, aggregator), f"layers.{depth}."
        layer.load_state_dict({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})

        def of(name, depth=depth):
            return [tensors[f"blocks.{depth}.type=node.{name}.{part}"] for part in ("weight", "bias")]

        own = h if depth else F.linear(h, *of("fc_input"))
        h = F.layer_norm(own + F.linear(F.gelu(layer(sample.dgl_graph(), h)), *of("fc_out")), [16], *of("norm"))
    written = embed(graph, model, tmp_path / "out", predictions=True)
    np.testing.assert_allclose(written["embedding"], F.normalize(h).detach(), atol=1e-5)
    test = sample.split == "test"
    assert result["test"]["micro_f1"] == pytest.approx(
        f1_score(sample.labels[test], written["prediction"][test], average="micro")
    )
    exported = sagepipe.load_model(model).to_dgl()(sample.dgl_graph(), torch.from_numpy(sample.x))
    np.testing.assert_allclose(exported.detach(), written["embedding"], atol=1e-5)


def test_a_typed_model_exports(tmp_path):
    shop = Shop()
    train(graph := shop.partition(tmp_path), model := tmp_path / "model", **RECIPE)
    exported = sagepipe.load_model(model).to_dgl()(
        shop.dgl_graph(),
        {"item": torch.tensor(shop.tables["item"]["features"])},
        ids={name: np.arange(size) for name, size in SIZES.items()},
    )
    for name, vectors in embed_types(graph, model, tmp_path / "out").items():
        np.testing.assert_allclose(exported[name].detach(), vectors, atol=1e-5)


def test_it_resumes_goes_on_and_is_the_same_on_two_workers(graph, tmp_path):
    alone = train(graph, tmp_path / "alone", **RECIPE, batch_size=64)
    train_until_its_first_checkpoint(graph, tmp_path / "resumed", **RECIPE, batch_size=64)
    train(graph, tmp_path / "resumed", **RECIPE, batch_size=64)
    assert_same_weights(tmp_path / "alone", tmp_path / "resumed")
    with on(2):
        assert train(graph, tmp_path / "two", **RECIPE, batch_size=64, store="partitioned")["losses"] == pytest.approx(
            alone["losses"], abs=1e-4
        )
    assert manifest(tmp_path / "two")["encoding"] == manifest(tmp_path / "alone")["encoding"]
    again = train(graph, tmp_path / "again", init_from=tmp_path / "alone", learning_rate=1e-9)
    assert again["test"] == pytest.approx(alone["test"], abs=1e-4)


def test_the_rate_follows_a_cosine():
    optimizer, steps = (
        DataParallelOptimizer(new_model(TrainSettings(dim=2), 2, 2), Schedule(8, 0.1, 4, 20), 0, ALONE),
        [],
    )
    for _ in range(20):  # under a constant gradient, Adam's step is the rate
        before = optimizer.weights[0].item()
        optimizer.gradient.fill_(1)
        optimizer.update()
        steps.append(before - optimizer.weights[0].item())
    expected = [0.1 * min((step + 1) / 4, 1) * (1 + np.cos(np.pi * step / 20)) / 2 for step in range(20)]
    assert steps == pytest.approx(expected, abs=1e-5)


def test_codes_learn_a_band_of_a_skewed_column_beside_a_constant_and_missing_values(tmp_path):
    random = np.random.default_rng(0)
    rank = random.random(1500)
    x = np.stack([np.exp(30 * rank), np.ones(1500), np.where(rank < 0.9, random.random(1500) < 0.5, np.nan)], 1)
    nodes = {"id": np.arange(1500), "features": x, "label": (rank * 4).astype(int) % 2 == 1}
    sagepipe.partition(**write_tables(tmp_path, nodes, {"src": [0], "dst": [1]}), out=(graph := tmp_path / "graph"))
    scores = [
        train(graph, tmp_path / str(codes), quantile_codes=codes, epochs=15)["test"]["roc_auc"] for codes in (0, 16)
    ]
    assert scores[0] < 0.9 < 0.98 < scores[1]
    assert list(map(len, manifest(tmp_path / "16")["encoding"]["quantiles"])) == [17, 0, 0]
