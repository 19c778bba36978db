"""What went wrong on earlier nights loosens no limit, and the predictions keep their meaning."""

import pytest

import sagepipe
from pipeline.nights.limits import PastValue, changed_nights, learnt_limit, unusual_pause


def date(day):
    return f"2026-03-{day:02}"


def limit_after(values, forced=(), days=1):
    past = [PastValue(date(day), value, day in forced) for day, value in enumerate(values, 1)]
    return learnt_limit(past, default=0.15, floor=0.02, days=days)[0]


def test_forced_nights_and_long_gaps_do_not_loosen_a_limit():
    assert limit_after([0.01] * 4) == pytest.approx(0.05)
    assert limit_after([0.01] * 4 + [0.1, 0.9] * 5, forced=range(5, 15)) == pytest.approx(0.05)
    assert limit_after([0.01] * 4, days=1000) == pytest.approx(1.5 * 0.15)


def test_nights_that_barely_pass_cannot_raise_a_limit_without_end():
    values = [0.1] * 3
    while len(values) < 30:
        values.append(0.99 * limit_after(values))
    assert max(values) < 1.5 * 0.15


def history(graphs, forced=()):
    return [
        {"date": date(day), "graph": graph, "tables": {"t": graph}, "status": "forced" if day in forced else "passed"}
        for day, graph in enumerate(graphs, 1)
    ]


def test_a_repeated_night_teaches_nothing():
    assert [night["graph"] for night in changed_nights(history("aabccc"))] == ["a", "b", "c"]


def test_tables_without_times_may_stand_still_about_as_long_as_they_have_before():
    def is_held(graphs, forced=()):
        return unusual_pause(history(graphs[:-1], forced), "t", graphs[-1], date(len(graphs))) is not None

    assert not is_held("a" * 20)
    assert not is_held("abcdeee")  # the first weekend
    assert not is_held("abcdeeefghijjjj") and is_held("abcdeeefghijjjjj")
    assert not is_held("abcdefghii") and is_held("abcdefghiii")
    assert is_held("abcdefghiiiiijkkk", forced=(10, 11, 12, 13))
    assert not is_held("aaaaaaabbbbbbbcccccccd" + "d" * 8)  # it changes once a week


def test_a_frozen_export_without_times_is_held_though_its_night_would_be_reused(lake):
    for day in (1, 2, 3, 4):
        lake.change()
        lake.night(day)
    assert lake.night(7)["status"] == "passed"
    with pytest.raises(sagepipe.HeldBackError, match="has not changed since 2026-03-04"):
        lake.night(8)
    assert lake.night(8, max_missing_days=4)["status"] == "passed"


def test_a_night_whose_predictions_mean_something_else_is_held(lake, tmp_path):
    def train(name, labels, **settings):
        lake.nodes["label"] = labels
        lake.write()
        sagepipe.partition(**lake.tables, out=tmp_path / name / "graph")
        model = tmp_path / name / "model"
        sagepipe.train(graph=tmp_path / name / "graph", out=model, dim=16, epochs=1, no_report=True, **settings)
        return model

    classes = lake.nodes["label"]
    lake.night(1, predictions=True, model=train("first", classes == 0, positive_class="true"))
    others = {
        r"score for False, and on 2026-03-01 .* score for True": train("other", classes == 0, positive_class="false"),
        r"one of the classes \[0, 1, 2\]": lake.model,
        "they are numbers": train("numbers", classes + 0.5),
    }
    for words, model in others.items():
        with pytest.raises(sagepipe.HeldBackError, match=f"changed their meaning.*{words}"):
            lake.night(2, predictions=True, model=model)
    assert lake.night(2, predictions=True, model=lake.model, force=True)["status"] == "forced"
    assert lake.night(3, predictions=True)["checks"]["meaning"]["passed"]
