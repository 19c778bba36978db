"""Uses all the additions, and prints what came of them as JSON. tests/test_extending.py runs it beside their source."""

import json

import numpy as np
import pandas as pd

import sagepipe

NODES = 600
SMALL = {"dim": 16, "fanouts": "5", "batch_size": 64, "device": "cpu", "parts": 2, "quiet": True}
TRAINING = {name: value for name, value in SMALL.items() if name != "parts"}


def amounts(is_round, random):
    """Only their cents tell the two kinds apart, which no network could learn from the numbers themselves."""
    return random.integers(10, 1000, len(is_round)) + np.where(is_round, 0, 0.25)


def write_tables():
    """A label is 10 higher if the node's own amount is round, and 5 if that of the one payment that it got is."""
    random = np.random.default_rng(0)
    own_is_round = random.random(NODES) < 0.5
    payment_is_round = random.random(NODES) < 0.5
    ids = np.arange(NODES)
    labels = 10 * own_is_round + 5 * payment_is_round + random.normal(size=NODES)
    nodes = pd.DataFrame({"id": ids, "amount": amounts(own_is_round, random), "label": labels})
    edges = pd.DataFrame({"src": np.roll(ids, 1), "dst": ids, "amount": amounts(payment_is_round, random)})
    nodes.to_parquet("nodes.parquet")
    edges.to_parquet("edges.parquet")
    nodes.assign(amount=nodes["amount"].round()).to_parquet("nodes without cents.parquet")
    return int(np.flatnonzero(own_is_round & payment_is_round)[0])


def night(nodes, date):
    tables = {"nodes": nodes, "edges": "edges.parquet"}
    return sagepipe.nightly(**tables, model="out/model", root="nights", date=date, predictions=True, quiet=True)


both_round = write_tables()
found = {}
found["run"] = sagepipe.run(
    nodes="nodes.parquet",
    edges="edges.parquet",
    feature_columns="amount",
    edge_feature_columns="amount",
    directed=True,
    task="quantiles",
    epochs=15,
    predictions=True,
    out="out",
    **SMALL,
)
found["explain"] = sagepipe.explain(both_round, graph="out/graph", model="out/model", quiet=True)
found["night"] = night("nodes.parquet", "2026-01-05")
try:
    night("nodes without cents.parquet", "2026-01-06")
except sagepipe.SagepipeError as error:
    found["held"] = str(error)

QUICK = TRAINING | {"graph": "out/graph", "epochs": 3, "report": False}
sagepipe.train(out="plain", **QUICK | {"epochs": 1})
found["tuned head"] = sagepipe.tune(task="quantiles", trials=2, out="tuned head", **QUICK)
found["tuned task"] = sagepipe.tune(objective="squared", trials=2, out="tuned task", **QUICK)
found["task"] = sagepipe.train(objective="squared", aggregator="contrast", out="task", **QUICK | {"epochs": 15})
sagepipe.embed(graph="out/graph", model="task", out="task embeddings", predictions=True, device="cpu", quiet=True)
try:
    sagepipe.train(objective="squared", metric="mrr", out="refused", **QUICK)
except sagepipe.InputError as error:
    found["refused"] = str(error)
print(json.dumps(found))
