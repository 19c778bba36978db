import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import sagepipe
from pipeline.reports.intervals import compare_by_jackknife, interval_of_mean, jackknife
from tests.graphs import communities, write_tables
from tests.shop import shop, write

NASTY = ["<script>alert(1)</script>", "$x^$ & 'y'", '_"><img src=x>']


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links |= {value[0] for name, value in attributes if name.endswith(("src", "href"))}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("objective", "baseline", "figures"), [("supervised", "raw features", 4), ("unsupervised", "degree", 3)]
)
def test_reports_need_no_other_file_and_keep_the_users_text_as_text(tmp_path, objective, baseline, figures):
    nodes, edges = communities()
    ids = np.char.add("<b>", nodes["id"].astype(str))
    nodes |= {"id": ids, "label": np.array(NASTY)[nodes["label"]]}
    for day in (1, 2):
        tables = write_tables(tmp_path, nodes, {end: ids[rows[day * 50 :]] for end, rows in edges.items()})
        if day == 1:
            result = sagepipe.run(**tables, out=tmp_path / "out", epochs=3, dim=16, objective=objective)["train"]
        sagepipe.nightly(**tables, model=tmp_path / "out/model", root=tmp_path / "root", date=f"2026-01-0{day}")
    model, night = Page(tmp_path / "out/model/report.html"), Page(tmp_path / "root/date=2026-01-02/_report/report.html")
    assert (model.tags.count("svg"), night.tags.count("svg"), "<b>" in night.text) == (figures, 3, True)
    for page in (model, night):
        assert page.links == {"#"}
        assert not {"script", "img"} & set(page.tags)
    assert all(words in model.text for words in [*NASTY, baseline, "95% interval"])
    assert "Passed and published" in night.text
    *epochs, final = map(json.loads, (tmp_path / "out/model/metrics.jsonl").read_text().splitlines())
    assert ([epoch["loss"] for epoch in epochs], final["test"]) == (result["losses"], result["test"])


QUICK = {"epochs": 2, "dim": 8, "fanouts": "3,3"}


def test_a_forecast_opens_with_its_question_its_rows_and_its_verdict(tmp_path):
    frames = shop()
    schema = write(tmp_path, frames, label="count(*) < 6", active="20 days")
    trained = sagepipe.run(schema=schema, question="q", out=tmp_path / "out", **QUICK)["train"]
    text = Page(tmp_path / "out/model/report.html").text
    targets = pd.read_parquet(tmp_path / "out/targets")
    test = targets[targets["split"] == "test"]
    assert "the model predicts “count(*) < 6” over its lines in the next 20 days" in text
    assert f"{len(frames['lines']):,} rows of lines" in text
    assert f"test has {len(test):,} rows ({test['time'].min():%Y-%m-%d}" in text
    ours = trained["test"]["roc_auc"]
    best = max(scores["roc_auc"] for scores in trained["baselines"].values())
    assert f"ROC AUC is {ours:.3f}, against {best:.3f}" in text
    assert all(title in text for title in ("Lift", "Calibration", "Top risks", "The score for each period"))

    night = {"schema": schema, "model": trained["path"], "root": tmp_path / "root", "predictions": True}
    sagepipe.nightly(date="2025-07-15", **night)
    with pytest.raises(sagepipe.HeldBackError):  # the tables end long before
        sagepipe.nightly(date="2025-07-31", **night)
    text = Page(tmp_path / "root/_held/2025-07-31/_report/report.html").text
    titles = ["Held back, because", "Failed checks", "The spread of the scores", "Who moved most", "All checks"]
    assert sorted(titles, key=text.index) == titles


def test_a_recommender_shows_lists_and_counts_the_users_own_rows(tmp_path):
    random = np.random.default_rng(0)
    users = random.integers(80, size=3000)
    items = [f"item{item}" for item in users % 4 * 15 + random.integers(15, size=3000)]
    times = pd.Timestamp("2025-01-01") + pd.to_timedelta(random.integers(100 * 86_400, size=3000), "s")
    orders = pd.DataFrame({"src": users, "dst": items, "at": times})
    sagepipe.run(edges=orders, src_type="user", dst_type="item", time_column="at", out=tmp_path / "out", **QUICK)
    text = Page(tmp_path / "out/model/report.html").text
    assert "3,000 edges" in text
    assert "95% interval" in text
    assert re.search(r"A few lists.*item\d+ ✓", text)


def test_targets_on_a_graph_without_times_and_a_test_with_one_class(tmp_path):
    nodes, edges = communities()
    edges = pd.DataFrame(edges)
    targets = pd.DataFrame({"id": nodes["id"], "label": nodes["label"] == 0}).sort_values("label", ascending=False)
    targets["time"] = pd.to_datetime(np.resize(["2025-01-01", "2025-02-01"], len(targets)))
    targets.iloc[-50:, 2] = pd.Timestamp("2025-03-01")
    targets["split"] = targets["time"].dt.month.map({1: "train", 2: "val", 3: "test"})
    nodes = pd.DataFrame({"id": nodes["id"], "features": list(nodes["features"])})
    tables = {"nodes": nodes, "edges": pd.concat([edges, edges[:70]]), "targets": targets}
    sagepipe.run(**tables, static="nodes,edges", out=tmp_path / "out", **QUICK)
    text = Page(tmp_path / "out/model/report.html").text
    assert f"{len(edges) + 70:,} edges" in text
    assert "The test rows give no ROC AUC" in text


def test_pairs_with_new_nodes_keep_their_dates_and_invent_no_row(tmp_path):
    random = np.random.default_rng(0)

    def pairs(count, first_day):
        seconds = np.sort(random.integers(first_day * 86_400, 100 * 86_400, count))
        ends = {"src": random.integers(100, size=count), "dst": random.integers(5000, 5050, count)}
        return pd.DataFrame(ends | {"time": pd.Timestamp("2025-01-01") + pd.to_timedelta(seconds, "s")})

    targets = pairs(900, 40).assign(label=random.random(900) < 0.1, split=np.repeat(["train", "val", "test"], 300))
    targets.loc[2::5, ["src", "dst", "label"]] = [1000, 9000, True]
    types = {"src_type": "user", "dst_type": "item", "time_column": "time", "relation": "to"}
    sagepipe.run(edges=pairs(3000, 0), targets=targets, **types, out=tmp_path / "out", **QUICK)
    html = (tmp_path / "out/model/report.html").read_text()
    test = targets[600:]
    assert f"test has 300 rows ({test['time'].min():%Y-%m-%d}" in html
    shown = {(int(src), int(dst)) for src, dst in re.findall(r">(\d+) to (\d+)<", html)}
    assert "edges (count" in html and not re.search(r"[>.]to[ .]", html)
    assert shown and shown <= set(zip(test["src"], test["dst"], strict=True))


def test_the_interval_of_a_difference_is_as_wide_as_its_spread_over_samples():
    random = np.random.default_rng(0)
    differences, widths = [], []
    for _ in range(40):
        labels = np.tile(random.integers(2, size=150), 2)  # each node has two equal rows, which tell no more than one
        ours, theirs = (labels + np.tile(random.normal(size=150), 2) for _ in range(2))

        def scorer(scores, labels=labels):
            return lambda rows: roc_auc_score(labels[rows], scores[rows])

        nodes = np.tile(np.arange(150), 2)
        found = compare_by_jackknife("roc_auc", jackknife(nodes, scorer(ours)), "trees", scorer(theirs))
        differences.append(found.ours - found.theirs)
        widths.append(found.interval[1] - found.interval[0])
    assert np.mean(widths) == pytest.approx(4 * np.std(differences), rel=0.2)


def test_the_interval_of_a_ranking_counts_the_draw_of_its_edges_and_of_its_pool():
    random = np.random.default_rng(0)
    intervals = []
    for _ in range(100):
        differences = np.tile(random.normal(size=(200, 1)), (2, 1)) + random.normal(size=100)
        intervals.append(interval_of_mean(np.tile(np.arange(200), 2), differences))
    low, high = np.transpose(intervals)
    assert np.mean(high - low) == pytest.approx(2 * 2.09 * np.sqrt(1 / 200 + 1 / 100), rel=0.1)
