"""The baselines and feature importance take the rows that their budget allows, and the report says how many."""

import pytest

from jobs.cli.summary import summary
from pipeline.reports import budget
from pipeline.reports.boosting import TreeSize
from tests.pipeline.helpers import Sample, manifest, train
from tests.typed import Shop


def test_a_smaller_budget_takes_fewer_rows_and_the_report_says_so(tmp_path, monkeypatch):
    sample = Sample(nodes=4000, edges=20_000, features=60)
    graph, sizes = sample.partition(tmp_path), {name: int((sample.split == name).sum()) for name in ("train", "test")}
    train(graph, tmp_path / "roomy", no_report=False, epochs=1)
    monkeypatch.setattr(budget, "LEAST_SECONDS", 1.01)
    results = [train(graph, tmp_path / name, no_report=False, epochs=1) for name in ("tight", "again")]
    roomy, tight = (manifest(tmp_path / name)["report_rows"] for name in ("roomy", "tight"))
    assert roomy["raw_features"] == sizes and roomy["importance"] == {"val": 128}
    assert tight["trees"] == {"train": 1000, "test": sizes["test"]} != roomy["trees"]
    assert tight["raw_features"]["train"] == 500 and tight["importance"]["val"] < 128
    assert results[0]["baselines"] == results[1]["baselines"]
    report = (tmp_path / "tight" / "report.html").read_text()
    assert f"Trees: fitted on 1,000 rows and scored on {sizes['test']} rows." in report
    assert f"to {tight['importance']['val']} predictions" in report


def test_a_longer_training_earns_a_larger_budget(graph, tmp_path, monkeypatch):
    after, budgets = budget.Budget.after, []
    monkeypatch.setattr(budget.Budget, "after", lambda *given: budgets.append(given) or after(*given))
    train(graph, tmp_path / "model", no_report=False)
    model, loader, steps, seeds = budgets[0]
    assert after(model, loader, steps, seeds).seconds == 5
    assert after(model, loader, 2 * 10**9, seeds).seconds == pytest.approx(
        2 * after(model, loader, 10**9, seeds).seconds
    )


@pytest.mark.parametrize("trees_per_round", [1, 41, 300])
def test_trees_shrink_to_their_budget(trees_per_round):
    wanted, least = TreeSize(300, 31, 256, 100_000), TreeSize(8, 4, 32, 1000)
    assert 1.5 < wanted.within(2.2, trees_per_round, least).seconds(trees_per_round) <= 2.2
    assert wanted.within(10**6, trees_per_round, least) == wanted


def test_trees_on_a_small_table_give_up_rounds_before_rows():
    wanted = TreeSize(rounds=170, leaves=31, columns=256, rows=1600)
    size = wanted.within(2.2, 7, TreeSize(8, 4, 32, 1000))
    assert size.rows / wanted.rows > 0.75 > size.rounds / wanted.rounds


def test_quantile_codes_change_nothing_for_the_trees(tmp_path):
    graph = Sample(nodes=6000, edges=20_000, features=30).partition(tmp_path)
    plain, coded = (train(graph, tmp_path / str(n), no_report=False, epochs=1, quantile_codes=n) for n in (0, 16))
    assert coded["report_rows"]["trees"] == plain["report_rows"]["trees"]
    assert f"fitted on {plain['report_rows']['trees']['train']:,} rows" in summary("train", plain)


def test_asking_for_the_report_of_a_model_that_has_none_says_so(graph, tmp_path, said):
    train(graph, tmp_path / "model", no_report=True)
    train(graph, tmp_path / "model", no_report=False)
    assert "was trained with --no-report" in said.text


def test_no_report_ranks_no_link_baseline_and_embeds_no_plot(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.workflows.exact_scores.project", lambda *_: pytest.fail("work was done for a report"))
    result = train(Shop().partition(tmp_path), tmp_path / "model", objective="link", epochs=1, no_report=True)
    assert result["baselines"] == {} and result["test"]["recall_at_20"] > 0
