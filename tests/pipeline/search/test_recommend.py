"""`recommend` and `similar --all` against a brute force."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import sagepipe
from pipeline.runtime.top_k import top_k
from pipeline.search import exact
from tests.pipeline.helpers import Sample, embed, on, train
from tests.typed import Shop, assert_top_k, embed_types, top_lists


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The arguments of `recommend`, and the embeddings."""
    graph = Shop().partition(folder := tmp_path_factory.mktemp("shop"))
    train(graph, folder / "model", objective="link")
    return {"graph": graph, "embeddings": folder / "out", "device": "cpu"}, embed_types(
        graph, folder / "model", folder / "out"
    )


@pytest.mark.parametrize(("workers", "k"), [(1, 7), (1, 500), (2, 20)])
def test_each_user_gets_the_best_items_that_they_have_not_bought(shop, tmp_path, monkeypatch, workers, k):
    monkeypatch.setitem(exact._BLOCK_SHAPES, "cpu", (13, 50))
    with on(workers):
        result = sagepipe.recommend(**shop[0], out=tmp_path, k=k)
    assert_top_k(tmp_path, shop[1]["user"] @ shop[1]["item"].T, Shop().bought(), k)
    table = pq.read_table(tmp_path)
    assert table.column_names == ["src", "dst", "rank", "score", "reason", "reason_item", "cold_start"]
    assert (result["sources"], result["rows"]) == (200, len(table))
    assert sagepipe.info(tmp_path, verify=True)["relation"] == "bought"


def test_only_some_and_linked_pairs_too(shop, tmp_path):
    sagepipe.recommend(**shop[0], out=tmp_path, only="5,150", include_linked=True)
    assert_top_k(tmp_path, shop[1]["user"] @ shop[1]["item"].T, np.zeros((200, 120), bool), 20, [5, 150])
    with pytest.raises(sagepipe.InputError, match="--k was 20, and is now 3"):
        sagepipe.recommend(**shop[0], out=tmp_path, only="5,150", include_linked=True, k=3)


def test_a_directed_relation_within_a_type_leaves_out_the_followed_and_oneself(shop, tmp_path):
    left_out, follows = np.eye(200, dtype=bool), Shop().tables["follows"]
    left_out[follows["src"], follows["dst"]] = True
    sagepipe.recommend(**shop[0], out=tmp_path, relation="follows")
    assert_top_k(tmp_path, shop[1]["user"] @ shop[1]["user"].T, left_out, 20)


def test_another_graph_is_matched_by_id_and_a_relation_that_was_not_learnt_is_warned_of(shop, tmp_path, said):
    other = Shop(seed=1)
    other.keep("bought", other.tables["bought"]["src"] < 190)
    other.keep("follows", (other.tables["follows"]["src"] < 190) & (other.tables["follows"]["dst"] < 190))
    sagepipe.recommend(**shop[0] | {"graph": other.partition(tmp_path, parts=4, method="metis")}, out=tmp_path / "top")
    assert_top_k(tmp_path / "top", shop[1]["user"] @ shop[1]["item"].T, other.bought(), 20)
    assert "10 of the sources are not in" in said.text
    sagepipe.recommend(**shop[0], out=tmp_path / "tags", relation="has")
    assert "never learnt to compare item with tag" in said.text


def test_similar_for_all_nodes_is_similar_for_each(shop, tmp_path):
    sagepipe.similar(embeddings=shop[0]["embeddings"], type="item", all=True, top=5, out=tmp_path)
    assert_top_k(tmp_path, shop[1]["item"] @ shop[1]["item"].T, np.eye(120, dtype=bool), 5)
    nearest = sagepipe.similar(7, embeddings=shop[0]["embeddings"], type="item", top=5)["neighbours"]
    assert [each["id"] for each in nearest] == [dst for dst, _ in top_lists(tmp_path)[7]]


def test_a_graph_without_types(graph, model, tmp_path):
    z, linked = embed(graph, model, tmp_path / "out")["embedding"], np.eye(300, dtype=bool)
    linked[Sample().src, Sample().dst] = linked[Sample().dst, Sample().src] = True
    sagepipe.recommend(graph=graph, embeddings=tmp_path / "out", out=tmp_path / "top")
    assert_top_k(tmp_path / "top", z @ z.T, linked, 20)


def test_the_approximate_search_reports_the_recall_that_it_has():
    from pipeline.search.approximate import ApproximateIndex

    torch.manual_seed(0)
    sources, candidates = F.normalize(torch.randn(1200, 8)), F.normalize(torch.randn(20_000, 8))
    scores = sources @ candidates.T
    counts = torch.tensor([5000, *range(30)] * 40)[:1200].clamp(max=5000 * (torch.arange(1200) < 100) + 30)
    left_out = torch.tensor(
        [[row, column] for row in range(1200) for column in scores[row].topk(counts[row]).indices.tolist()]
    )
    scores[left_out[:, 0], left_out[:, 1]] = -torch.inf
    index = ApproximateIndex(candidates, 10)
    report, found = index.tune(sources[:600], left_out[left_out[:, 0] < 600]), index.search(sources, left_out, 10)
    torch.testing.assert_close(found.scores, scores.gather(1, found.candidates))
    recall = float((found.scores >= scores.topk(10).values[:, -1:] - 1e-6)[600:].float().mean())
    assert 0.93 < recall < 1
    assert report["recall"] == pytest.approx(recall, abs=0.02)
    assert report["lists_searched"] < report["lists"] / 8


def test_approximate_from_the_command(shop, tmp_path):
    assert sagepipe.recommend(**shop[0], out=tmp_path, approximate=True)["approximate"]["recall"] > 0.9
    lists, bought = top_lists(tmp_path), Shop().bought()
    assert [len(each) for each in lists.values()] == [20] * 200
    assert not any(bought[src, dst] for src, each in lists.items() for dst, _ in each)


@pytest.mark.parametrize("width", [3, 700, 5000])
def test_top_k_is_torchs(width):
    scores = torch.randn(9, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(tuple(top_k(scores, 5)), tuple(scores.topk(min(5, width))))
