"""The checks of edges and predictions, and the limits that a root learns from its own nights."""

import numpy as np
import pytest

import sagepipe
from tests.graphs import communities
from tests.timed import SMALL, START, Bank

pytestmark = pytest.mark.slow

OPEN = {"max_drift": 2}  # so that only the check in question can hold the night


def held(lake, day, **settings):
    with pytest.raises(sagepipe.HeldBackError) as raised:
        lake.night(day, **settings)
    return str(raised.value)


@pytest.fixture
def directed(lake, tmp_path):
    lake.nodes["label"] = lake.nodes["label"] == 0
    lake.write()
    sagepipe.run(**lake.tables, directed=True, out=tmp_path / "out", dim=16, epochs=20, no_report=True)
    lake.model = tmp_path / "out" / "model"
    return lake


@pytest.mark.parametrize("fault", ["scrambled", "reversed"])
def test_broken_edges_are_held_on_the_second_night_with_advice_that_works(directed, fault):
    lake, good = directed, dict(directed.edges)
    lake.night(1)
    scrambled = {"dst": np.random.default_rng(0).permutation(good["dst"])}
    lake.edges = good | (scrambled if fault == "scrambled" else {"src": good["dst"], "dst": good["src"]})
    lake.write()
    message = held(lake, 2, **OPEN)
    assert "edge_turnover" in message and "neither swapped nor sorted separately" in message and "--force" in message
    assert ("likeness_change" in message) == (fault == "scrambled") and lake.latest() == 1
    lake.edges = good
    lake.change()
    assert lake.night(2)["status"] == "passed"


def test_the_sample_measures_what_all_edges_would(lake):
    lake.nodes, lake.edges = communities(6000, 150_000)  # more nodes, and more edges for each, than the sample takes
    lake.write()
    lake.night(1, force=True)
    before = {tuple(sorted(pair)) for pair in zip(*lake.edges.values(), strict=True)}
    lake.change(30_000)
    after = {tuple(sorted(pair)) for pair in zip(*lake.edges.values(), strict=True)}
    turnover = lake.night(2, force=True)["checks"]["edge_turnover"]["value"]
    assert turnover == pytest.approx(1 - len(before & after) / min(len(before), len(after)), abs=0.01)


def test_growth_raises_no_alarm_and_tightens_the_limits(directed, full):
    lake, days = directed, 28 if full else 8
    nodes, edges = communities(900, 6000)
    nodes["label"] = nodes["label"] == 0
    for day in range(1, days + 1):
        count = 600 + 8 * day
        kept = (np.maximum(edges["src"], edges["dst"]) < count) & (np.arange(6000) >= 10 * day)  # and a few end
        lake.nodes, lake.edges = (
            {name: each[:count] for name, each in nodes.items()},
            {name: each[kept] for name, each in edges.items()},
        )
        lake.write()
        checks = lake.night(day, predictions=True, keep=2)["checks"]
    assert {"score_shift", "flagged_change", "degree_change", "likeness_change"} <= checks.keys()
    assert checks["drift"]["limit"] < 0.1 and checks["edge_turnover"]["limit"] == 0.1
    lake.change(len(lake.edges["dst"]) // 5)
    assert "after nights with about" in held(lake, days + 1, predictions=True)
    given = {"max_drift": 0.15, "max_edge_turnover": 0.3, "max_degree_change": 0.3, "max_likeness_change": 0.5}
    assert lake.night(days + 1, predictions=True, **given)["status"] == "passed"


def test_a_graph_whose_edges_are_new_every_night_is_learnt_too(lake):
    for day in range(1, 6):
        lake.edges = communities(seed=day)[1]
        lake.write()
        assert lake.night(day, force=day < 5)["status"] == ("forced" if 1 < day < 5 else "passed")


def test_a_flood_of_flags_is_held(directed):
    lake, limits = (
        directed,
        {"predictions": True, "threshold": 0.6, "max_feature_shift": 9, "max_likeness_change": 9} | OPEN,
    )
    positive = lake.nodes["features"][lake.nodes["label"]].mean(0)
    lake.nodes["features"] -= positive
    lake.write()
    lake.night(1, **limits)
    lake.nodes["features"] += 2 * positive
    lake.write()
    message = held(lake, 2, **limits)
    assert "flagged_change" in message and "score_shift" in message


def test_a_damaged_line_of_history_is_passed_over(lake, said):
    lake.night(1)
    with (lake.root / "_metrics.jsonl").open("a") as file:
        file.write("{cut\n")
    lake.change()
    assert lake.night(2)["status"] == "passed" and "_metrics.jsonl is damaged" in said.text


def test_edge_features_are_held_against_training_and_an_untrained_type_may_be_all_alike(tmp_path, said):
    bank = Bank()
    bank.tables["owns"]["dst"] = np.arange(60) % 2  # two devices, alike in their degrees and their accounts' means
    bank.tables["account"] = bank.tables["account"].assign(income=0.0, opened=START, tags="a")
    graph, targets = bank.partition(tmp_path)
    sagepipe.train(graph=graph, targets=targets, out=tmp_path / "model", **SMALL | {"fanouts": "4"})
    paid = bank.tables["paid"]

    def night(name, table):
        bank.tables["paid"] = table
        return sagepipe.nightly(
            schema=bank.write(tmp_path / name),
            model=tmp_path / "model",
            root=tmp_path / name / "root",
            date="2025-04-11",
        )

    checks = night("same", paid)["checks"]
    assert checks["edge_feature_shift of paid"]["value"] == 0 and "spread of account" in checks
    assert "collapsed" not in said.text
    for name, changed in {"amount": paid["amount"] * 100, "channel": paid["channel"].str.upper()}.items():
        with pytest.raises(sagepipe.HeldBackError, match=f"edge feature {name} differs from training"):
            night(name, paid.assign(**{name: changed}))
