"""A relation that has the pairs of the predicted one would show its held-out edges."""

import numpy as np
import pandas as pd
import pytest
import yaml

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from pipeline.tasks.repeated_relations import refuse_repeated_relations

PAIRS = pd.DataFrame(np.random.default_rng(0).integers(60, size=(600, 2)), columns=["src", "dst"]).assign(at=range(600))
FORWARD = {"src-type": "user", "dst-type": "item"}
BACKWARD = {"src-type": "item", "dst-type": "user", "src-column": "dst", "dst-column": "src"}
WITHIN = {"src-type": "user", "dst-type": "user", "directed": True}
TIMED = {"time-column": "at"}


def graph_of(folder, bought, other, other_rows):
    PAIRS[:300].to_parquet(folder / "bought")
    PAIRS[other_rows].to_parquet(folder / "other")
    schema = {"edges": {"bought": bought | {"path": "bought"}, "other": other | {"path": "other"}}}
    (folder / "schema.yaml").write_text(yaml.safe_dump(schema))
    sagepipe.partition(schema=folder / "schema.yaml", out=folder / "graph", parts=2)
    return Graph.open(Folder(folder / "graph"))


@pytest.mark.parametrize("objective", ["link", "unsupervised"])
def test_training_refuses_a_listed_reverse(tmp_path, objective):
    graph = graph_of(tmp_path, FORWARD, BACKWARD, slice(300))
    with pytest.raises(sagepipe.InputError, match="other repeats bought"):
        sagepipe.train(graph=graph.folder.url, relation="bought", objective=objective, out=tmp_path / "model")


@pytest.mark.parametrize(
    ("bought", "other", "rows"),
    [
        (FORWARD, FORWARD, slice(100)),
        (FORWARD | TIMED, BACKWARD, slice(300)),
        (WITHIN, WITHIN | {"src-column": "dst", "dst-column": "src"}, slice(300)),
    ],
)
def test_the_same_pairs_in_any_form(tmp_path, bought, other, rows):
    graph = graph_of(tmp_path, bought, other, rows)
    with pytest.raises(sagepipe.InputError, match="other repeats bought: 100%"):
        refuse_repeated_relations(graph, graph.predicted("bought"))


@pytest.mark.parametrize(
    ("bought", "other", "rows"), [(FORWARD, FORWARD, slice(600)), (FORWARD | TIMED, BACKWARD | TIMED, slice(300))]
)
def test_views_of_purchases_and_earlier_events_are_allowed(tmp_path, bought, other, rows):
    graph = graph_of(tmp_path, bought, other, rows)
    refuse_repeated_relations(graph, graph.predicted("bought"))
