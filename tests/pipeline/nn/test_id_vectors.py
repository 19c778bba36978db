"""Learned id vectors: their sparse updates, their checkpoints, and their life in later graphs."""

import numpy as np
import pandas as pd
import pytest
import torch

import sagepipe
from pipeline.nn.id_table import IdTable
from pipeline.runtime.process_group import ALONE
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags
from tests.pipeline.helpers import (
    Sample,
    embed,
    manifest,
    on,
    train,
    train_until_its_first_checkpoint,
    until_the_second_checkpoint,
)
from tests.typed import SIZES, TASTES, Shop, embed_types

pytestmark = pytest.mark.slow

LINK = {"objective": "link", "sampler": "keyed", "id_embeddings": "on"}


def test_an_update_is_row_wise_adagrad_on_the_dense_gradient():
    torch.manual_seed(0)
    dense, squares = torch.randn(50, 9, requires_grad=True), torch.zeros(50)
    table = IdTable(dense.detach().clone(), PartitionBook([range(50)], ALONE), 0.1)
    for _ in range(3):
        bags = [
            Bags(torch.randint(40, (6, size)), torch.rand(6, size) * (torch.rand(6, size) < 0.8)) for size in (1, 5)
        ]
        directions = [torch.randn(6, 9) for _ in bags]
        sums = [(dense[nodes] * factors[:, :, None]).sum(1) for nodes, factors in bags]
        torch.testing.assert_close(table.lookup(bags, training=True), sums)
        table.update(directions)
        (gradient,) = torch.autograd.grad(sums, dense, directions)
        squares += gradient.square().mean(1)
        dense.data -= 0.1 * gradient / squares.sqrt().clamp(min=1e-12)[:, None]
        torch.testing.assert_close(table.vectors, dense.detach())


def test_a_graph_without_features_learns_its_communities(tmp_path):
    graph = Sample(nodes=600, edges=6000).partition(tmp_path, feature_columns="")
    scores = {
        way: train(graph, tmp_path / way, id_embeddings=way, epochs=30)["test"]["micro_f1"] for way in ("auto", "on")
    }
    assert scores["auto"] < 0.5 < 0.9 < scores["on"]
    assert (tmp_path / "on" / "ids").is_dir()
    assert embed(graph, tmp_path / "on", tmp_path / "out")["embedding"].shape == (600, 16)


@pytest.mark.parametrize(("before", "after", "seconds"), [(1, 1, 300), (2, 2, 0), (2, 3, 0)])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, said, before, after, seconds):
    graph, settings = Shop().partition(tmp_path), LINK | {"max_steps": 3, "checkpoint_seconds": seconds}
    with on(before):
        unbroken = train(graph, tmp_path / "unbroken", **settings)
    with pytest.MonkeyPatch.context() as patch, on(before):
        patch.setattr("jobs.commands.train._on_worker", until_the_second_checkpoint)
        with pytest.raises(ZeroDivisionError):
            train(graph, tmp_path / "resumed", **settings)
    with on(after):
        resumed = train(graph, tmp_path / "resumed", **settings)
    assert "Resuming at epoch" in said.text
    assert resumed["losses"] == pytest.approx(unbroken["losses"], abs=1e-5)
    if before == after:
        assert manifest(tmp_path / "resumed")["fingerprint"] == manifest(tmp_path / "unbroken")["fingerprint"]


def test_a_checkpoint_whose_id_vectors_are_damaged_is_passed_over(tmp_path, said):
    train(graph := Shop().partition(tmp_path), tmp_path / "unbroken", **LINK)
    train_until_its_first_checkpoint(graph, tmp_path / "resumed", **LINK)
    next((tmp_path / "resumed").glob("_checkpoints/ids-*/user-*")).write_bytes(b"cut off")
    train(graph, tmp_path / "resumed", **LINK)
    assert "is damaged, and is skipped" in said.text
    assert manifest(tmp_path / "resumed")["fingerprint"] == manifest(tmp_path / "unbroken")["fingerprint"]


def test_new_users_are_embedded_from_their_purchases_and_init_from_keeps_the_old(tmp_path, said):
    early = Shop()
    early.keep("bought", early.tables["bought"]["src"] < 160)
    early.keep("follows", (early.tables["follows"]["src"] < 160) & (early.tables["follows"]["dst"] < 160))
    train(early.partition(tmp_path / "early"), model := tmp_path / "model", **LINK, epochs=8)
    z = embed_types(later := Shop().partition(tmp_path / "later", parts=5), model, tmp_path / "out")
    assert "40 ids of user are new to the model" in said.text
    best = (z["user"][160:] @ z["item"].T).argsort(1)[:, -10:]
    assert np.mean(best % TASTES == np.arange(160, SIZES["user"])[:, None] % TASTES) > 0.8
    still = {"learning_rate": 1e-9, "id_learning_rate": 0, "epochs": 1}
    train(later, tmp_path / "next", objective="link", init_from=model, **still)
    old, new = (
        sagepipe.load_model(each).to_dgl().id_vectors("user", range(200)) for each in (model, tmp_path / "next")
    )
    assert torch.equal(old[:160], new[:160])
    assert (old.any(1).sum(), new.any(1).sum()) == (160, 200)


def test_a_graph_with_none_of_the_models_ids_is_refused(tmp_path):
    edges = pd.DataFrame({"src": np.arange(200) % 40, "dst": np.arange(200) % 23})
    types = {"src_type": "user", "dst_type": "item"}
    sagepipe.run(edges=edges, **types, out=tmp_path, dim=8, epochs=1, no_report=True)
    sagepipe.partition(edges=edges + 1000, **types, out=tmp_path / "other")
    with pytest.raises(sagepipe.InputError, match="by their ids alone"):
        sagepipe.embed(graph=tmp_path / "other", model=tmp_path / "model", out=tmp_path / "out")
