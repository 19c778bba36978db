"""What each page of the docs says that its commands print or write. tests/test_docs.py runs the commands.

Each function is named for its page, and runs in the reader's folder. It reads the results as a user would, with pandas.
"""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

NODES = 200  # in `lake`
FEATURES = 4  # in `lake`
SHOP = Path("sagepipe-demo/shop")


@dataclasses.dataclass
class Session:
    """What a reader of one page has seen."""

    outputs: dict = dataclasses.field(default_factory=dict)  # by command line
    variables: dict = dataclasses.field(default_factory=dict)  # that the Python blocks have set
    python_output: str = ""
    answers: list = dataclasses.field(default_factory=list)  # the status and the JSON that each `curl` got

    def printed(self, start):
        """The output of the first command line that starts so."""
        return next(output for line, output in self.outputs.items() if line.startswith(start))


def manifest(folder):
    return json.loads(Path(folder, "_manifest.json").read_text())


def rows(folder):
    """Embeddings and any predictions, by id."""
    return pd.read_parquet(folder).set_index("id").sort_index()


def vectors(folder):
    return np.stack(rows(folder)["embedding"])


def latest_night(root):
    return Path(root, "date=" + json.loads(Path(root, "_latest.json").read_text())["date"])


def number_on_line(output, first_word, after=""):
    """The number that follows the word `after`, on the first line that starts with `first_word`."""
    found = re.search(rf"^\s*{first_word}\s.*?{after}\s*(-?\d[\d.]*)", output, re.M)
    assert found, f"No line has {first_word!r} and {after!r}:\n{output}"
    return float(found[1])


def rounded(number):
    return pytest.approx(number, abs=1e-3)


def listed(output):
    """The (number, name) of each line of a ranked list."""
    return [(float(number), name) for number, name in re.findall(r"^\s*([+-]?\d+\.\d+)\s+(.+)$", output, re.M)]


def accuracy_on_test(embeddings, nodes):
    truth = rows(nodes).query("split == 'test'")
    return (rows(embeddings)["prediction"][truth.index] == truth["label"]).mean()


def assert_lists_the_nearest(output, embeddings, node):
    table = pd.DataFrame(vectors(embeddings), index=rows(embeddings).index.astype(str))
    cosines = (table @ table.loc[str(node)]).drop(str(node))
    scores, ids = zip(*listed(output), strict=True)
    np.testing.assert_allclose(scores, np.sort(cosines)[::-1][:10], atol=1e-4)
    np.testing.assert_allclose(scores, cosines[list(ids)], atol=1e-4)


def readme(session):
    night = latest_night("page-nights")
    assert manifest("pages/model")["workers"] == 2
    np.testing.assert_allclose(vectors(night), vectors("pages/embeddings"), atol=1e-4)
    assert_lists_the_nearest(session.printed("similar"), "pages/embeddings", "page-42")

    readme = (Path(__file__).parents[1] / "README.md").read_text()
    shown = re.search(r"```yaml\n(.*?)```", readme, re.S)[1]
    assert shown.count("\n") == 10
    assert Path("sagepipe-demo/shop/schema.yaml").read_text().startswith(shown)
    assert re.match(r"42 is predicted (True|False)", session.printed("explain"))
    assert "boosted trees" in Path("churn/model/report.html").read_text()
    assert session.python_output.count("'score': 0.") == 3


def better_models(session):
    raced = manifest("preset-model")
    winner, *others = raced["trials"]
    assert "default" in [trial["recipe"] for trial in raced["trials"]]
    assert all(winner["val"]["micro_f1"] >= trial["val"].get("micro_f1", 0) for trial in others)
    assert raced["settings"] | winner["settings"] | {"epochs": 5} == raced["settings"]
    assert f"recipe    {winner['recipe']}, with --epochs 5" in session.printed("train")
    side_by_side = session.printed("info")
    assert re.search(r"--preset\s+paper\s+strong", side_by_side)
    assert "--aggregator" not in side_by_side  # in which they agree
    scores = re.search(r"test micro_f1\s+(\S+)\s+(\S+)", side_by_side).groups()
    expected = [manifest(model)["test"]["micro_f1"] for model in ("out/model", "preset-model")]
    assert list(map(float, scores)) == pytest.approx(expected, abs=1e-3)
    assert manifest("label-model")["settings"]["label_inputs"]


def databases(session):
    page = Path(__file__).parents[1] / "docs" / "databases.md"
    assert (SHOP / "schema.yaml").read_text() in page.read_text()
    assert Path("draft.yaml").read_text().count("static: true") == 2
    assert set(manifest("churn/graph")["relations"]) == {"orders"}
    assert manifest("churn/model")["test"]["roc_auc"] > 0.65

    assert list(pd.read_parquet("spend")) == ["id", "time", "label", "split"]
    assert manifest("spend-model")["test"]["r2"] > 0.1
    assert (rows("spend-forecast/type=customers")["prediction"] >= 0).all()

    orders = pd.read_parquet(SHOP / "orders.parquet")
    active = orders[orders["at"] >= pd.Timestamp("2026-01-01") - pd.Timedelta(days=90)]["customer"]
    assert set(rows("churn-nights/date=2026-01-01/type=customers").index) == set(active)
    scored = rows("churn/embeddings/type=customers")["score"].dropna().index
    assert set(scored) == set(rows("spend-forecast/type=customers").index)
    assert set(scored) == set(orders[orders["at"] > orders["at"].max() - pd.Timedelta(days=90)]["customer"])
    assert active.nunique() == 849


def explaining(session):
    contributions = listed(session.printed("explain"))
    assert len(contributions) == 9  # the top three of its own features, its neighbours' features, and its neighbours
    for start in (0, 3, 6):
        sizes = [abs(number) for number, _ in contributions[start : start + 3]]
        assert sizes == sorted(sizes, reverse=True)
    edges = pd.read_parquet("lake/edges")
    neighbours = {*edges.query("src == 42")["dst"], *edges.query("dst == 42")["src"]}
    assert {int(name) for _, name in contributions[6:]} <= neighbours


def jobs(session):
    assert f"{NODES} nodes" in session.printed("partition")
    assert len(manifest("model")["epochs"]) == 5
    assert accuracy_on_test("embeddings", "lake/nodes") == rounded(
        number_on_line(session.printed("train"), "test", "micro_f1")
    )
    from_file = manifest("model-from-file")["settings"]
    assert [from_file[name] for name in ("batch_size", "dim", "epochs")] == [1024, 64, 2]
    assert manifest("model")["fingerprint"] in session.printed("info model")
    assert re.search(r"(?i)verified:?\s+(true|yes)", session.printed("info embeddings --verify"))


def layers(session):
    assert vectors("sage-embeddings").shape == (NODES, 256)
    assert manifest("sage-model")["settings"]["layer"] == "dgl.nn:SAGEConv"
    assert tuple(session.variables["embeddings"].shape) == (3, 256)
    assert re.search(r"\[[012], [012], [012]\]", session.python_output)


def nightly(session):
    first = Path("lake/nights/date=2026-01-31")
    second = latest_night("lake/nights")
    assert "2026-01-31" in session.printed("info lake/nights")
    assert len(session.variables["latest"]) == NODES
    index = session.variables["index"]
    np.testing.assert_array_equal([index[node] for node in range(NODES)], vectors(first))
    assert session.variables["applied"] == manifest(first)["id"] == manifest(second)["follows_id"]

    assert manifest(second)["model"] != manifest(second)["space"] == manifest(first)["space"]
    assert manifest(second)["alignment"]["cosine_after"] >= manifest(second)["alignment"]["cosine_before"]
    np.testing.assert_allclose(vectors("two-nodes"), vectors(second)[[17, 42]], atol=1e-4)
    assert len(Path("lake/nights/_metrics.jsonl").read_text().splitlines()) == 2


def python(session):
    scores = session.variables["result"]["train"]["test"]
    predicted = rows("from-frames/embeddings").query("split == 'test'")["prediction"]
    truth = rows("sagepipe-demo/synthetic/nodes.parquet")["label"]
    assert (predicted == truth[predicted.index]).mean() == pytest.approx(scores["micro_f1"])
    assert session.variables["answer"]["id"].to_pylist() == ["new-page", "page-42"]
    assert re.search(r"'id': 'new-page', 'prediction': '[a-z]+'", session.python_output)


def recommendations(session):
    model = manifest("shop/model")
    assert f"{model['test']['recall_at_20']:.4g}" in session.printed("run --edges")
    assert model["test"]["recall_at_20"] == pytest.approx(0.58, abs=0.03)
    assert model["test"]["recall_at_20"] > 1.5 * model["baselines"]["popularity"]["recall_at_20"]

    orders = pd.read_parquet(SHOP / "orders.parquet").rename(columns={"customer": "src", "product": "dst"})
    num_customers = orders["src"].nunique()
    top = pd.read_parquet("shop/recommendations").sort_values(["src", "rank"])
    assert list(top) == ["src", "dst", "rank", "score", "reason", "reason_item", "cold_start"]
    assert top["rank"].tolist() == list(range(1, 11)) * num_customers
    assert not top.merge(orders).empty
    assert pd.read_parquet("new-to-them").merge(orders).empty
    in_stock = pd.read_csv("in-stock.csv")["id"]
    assert pd.read_parquet("stocked")["dst"].isin(in_stock).tolist() == [True] * num_customers * 5
    assert dict(pd.read_parquet("three-customers").groupby("src")["cold_start"].all()) == {17: 0, 42: 0, 9999: 1}
    assert_lists_the_nearest(session.printed("similar"), "shop/embeddings/type=product", "P1")
    assert pd.read_parquet("similar-items")["src"].nunique() == 240
    assert manifest("quick-items")["approximate"]["recall"] > 0.8

    tonight = pd.read_parquet(latest_night("shop-nights") / "_recommendations")
    assert tonight["dst"].isin(in_stock).tolist() == [True] * num_customers * 10
    assert manifest("new-shop-model")["init_from"] == manifest("shop-with-features/model")["fingerprint"]


def reddit(session):
    printed = session.printed("run")
    assert accuracy_on_test("reddit-out/embeddings", "reddit/nodes") == rounded(
        number_on_line(printed, "test", "micro_f1")
    )
    assert manifest("reddit-out/model")["settings"]["inductive"]
    assert len(vectors("reddit-out/embeddings")) == 1000
    assert re.search(r"store\s+replicated", session.printed("plan"))


def risk_scores(session):
    printed = session.printed("train")
    backtest = pd.read_parquet("backtest/type=account")
    assert set(backtest) == {"id", "time", "embedding", "prediction", "probabilities", "score", "split"}
    targets = pd.read_csv("defaults.csv", parse_dates=["time"])
    backtest = backtest.astype({"time": targets["time"].dtype}).merge(targets, validate="one_to_one")
    assert len(backtest) == len(targets)
    train, val, test = (backtest[backtest["split"] == split] for split in ("train", "val", "test"))
    assert train["time"].max() < val["time"].min() <= val["time"].max() < test["time"].min()
    assert roc_auc_score(test["label"], test["score"]) == rounded(number_on_line(printed, "test", "roc_auc"))
    assert number_on_line(printed, "trees", "roc_auc") > 0.7
    assert val.query("prediction")["label"].mean() >= 0.8  # four in five flagged accounts

    assert len(rows("one-day/type=account")) == 300
    scores = rows("bank-nights/date=2026-03-30/type=account")["score"]
    assert f"{scores.max():.6f}"[:-2] in session.python_output
    explained = re.search(r"17 is predicted \w+, with a score of ([\d.]+\d)", session.printed("explain"))
    assert float(explained[1]) == pytest.approx(scores[17], abs=1e-3)


def serving(session):
    statuses, answers = zip(*session.answers, strict=True)
    assert statuses == (200, 200, 422, 200, 200)
    known, new, refused, explained, health = answers
    published = rows("churn-nights/date=2026-01-01/type=customers").loc[42]
    assert known["rows"][0]["score"] == pytest.approx(published["score"], abs=1e-4)
    np.testing.assert_allclose(known["rows"][0]["embedding"], published["embedding"], atol=1e-4)
    assert new["rows"][0]["id"] == 9001
    assert 0 < new["rows"][0]["score"] < 1
    assert "9001" in refused["error"]
    assert explained["rows"][0]["score"] == rounded(published["score"])
    assert len(explained["rows"][0]["features"]) == 2
    assert health["status"] == "ok"
    assert health["night"] == "2026-01-01"


def sizing(session):
    assert number_on_line(session.printed("plan --graph"), "fewest workers") == 1
    large = session.printed("plan --num-nodes")
    assert "111,000,000 nodes" in large
    assert all(re.search(rf"^\s*{need}\s.* GB", large, re.M) for need in ("memory", "disk"))


def tables(session):
    assert "3 nodes, 4 edges, 0 features" in session.printed("partition --edges follows.txt")
    assert "3 nodes, 4 edges, 2 features" in session.printed("partition --nodes users.csv")
    assert "2 nodes, 2 edges, 1,433 features" in session.printed("partition --nodes cora")


def text(session):
    words = {"the", "folding", "of", "protein"}
    names = [feature["name"] for feature in session.variables["reasons"]["features"]]
    assert {f"title: {word}" for word in words} & set(names)
    assert len(manifest("papers/model")["encoding"]["other_kinds"]["text"]["title"]["words"]) == 8


def training(session):
    printed = session.printed("train --graph out/graph --out walk-model")
    scores = manifest("walk-model")["test"]
    for name in ("mrr", "roc_auc", "degree_mrr", "degree_roc_auc"):
        assert scores[name] == rounded(number_on_line(printed, "test", rf"\b{name}"))
    evaluated = session.printed("evaluate")
    assert number_on_line(evaluated, "deepwalk") > number_on_line(evaluated, "random") + 0.2
    assert manifest("quick-model")["best_epoch"] >= 1


CLAIMS = {
    "README.md": readme,
    "better-models.md": better_models,
    "databases.md": databases,
    "explaining.md": explaining,
    "jobs.md": jobs,
    "layers.md": layers,
    "nightly.md": nightly,
    "python.md": python,
    "recommendations.md": recommendations,
    "reddit.md": reddit,
    "risk-scores.md": risk_scores,
    "serving.md": serving,
    "sizing.md": sizing,
    "tables.md": tables,
    "text.md": text,
    "training.md": training,
}
