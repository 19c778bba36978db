"""Labels, which a node table and a targets table read alike, and columns that hold a split."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sagepipe
from partitioning.formats.graph import TEST, TRAIN, VAL, Graph
from partitioning.io import Folder
from partitioning.tables.targets import Targets
from tests.partitioning.tables.reading import partitioned

pytestmark = pytest.mark.usefixtures("workspace")
AMOUNTS = [f"{number}.25" for number in range(30)]


def labels_of(values, role, suffix, task=None):
    frame = pd.DataFrame({"id": range(len(values)), "time": 5, "label": values})
    path = f"labels.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    if role == "nodes":
        return partitioned(path, task=task)["label"]
    partitioned(frame[["id"]])
    batches = Targets.open(path, Graph.open(Folder("g")), None, labelled=True, task=task).batches()
    return pa.concat_tables(rows.columns for rows in batches)["label"].to_pylist()


@pytest.mark.parametrize(("role", "suffix"), [("nodes", "parquet"), ("targets", "csv")])
@pytest.mark.parametrize(
    ("values", "task", "expected"),
    [
        (["Yes", "NA", "No", "None"], None, ["Yes", None, "No", None]),
        (["churned", "NULL", "stayed", "NA"], None, ["churned", None, "stayed", None]),
        (["Mild", "None", "Severe"], None, ["Mild", "None", "Severe"]),
        (["EU", "NA", "APAC"], None, ["EU", "NA", "APAC"]),
        (["1", "2", "3+"], None, ["1", "2", "3+"]),
        (["1", "2", "?"], "classification", ["1", "2", "?"]),
        (["1.5", "NA", "2"], "regression", [1.5, None, 2]),
    ],
)
def test_what_is_a_class_and_what_is_no_label(role, suffix, values, task, expected):
    assert labels_of(values, role, suffix, task) == expected


@pytest.mark.parametrize(("role", "suffix"), [("nodes", "csv"), ("targets", "parquet")])
@pytest.mark.parametrize(
    ("values", "cell"),
    [
        ([*AMOUNTS, "#DIV/0!"], "#DIV/0!"),
        ([*map(str, range(30)), "error"], "error"),
        (["0", "1", "#VALUE!"], "#VALUE!"),
        (["12,5", "3", "3"], "12,5"),
        (["yes", "no", "?"], "?"),
        (["yes", "no", "Yes"], "Yes"),
    ],
)
def test_a_cell_that_would_make_false_classes_is_named(role, suffix, values, cell):
    with pytest.raises(sagepipe.InputError) as refusal:
        labels_of(values, role, suffix)
    assert repr(cell) in str(refusal.value)
    assert "-columns" not in str(refusal.value)


def test_numbers_that_were_stored_as_text_are_no_classes():
    with pytest.raises(sagepipe.InputError, match="--task regression"):
        labels_of(AMOUNTS, "nodes", "parquet")


HELD_OUT = np.arange(100) % 5 == 0


@pytest.mark.parametrize(
    "columns",
    [
        {"is_test": HELD_OUT},
        {"isTest": HELD_OUT.astype(float)},
        {"test_mask": HELD_OUT},
        {"holdout": np.where(HELD_OUT, "yes", "no")},
        {"is_train": ~HELD_OUT},
        {"in_train": ~HELD_OUT, "in_test": HELD_OUT},
    ],
    ids=" ".join,
)
def test_flags_that_no_setting_names_give_the_split(columns):
    frame = pd.DataFrame({"id": range(100), "x": 1.0} | columns)
    graph = partitioned(frame, feature_columns="*")
    split = np.array(graph["split"])
    np.testing.assert_array_equal(split == TEST, HELD_OUT)
    assert set(split[~HELD_OUT]) == {TRAIN, VAL}
    assert graph["features"] == [[1]] * 100


def test_a_targets_table_has_its_split_by_flags_too():
    frame = pd.DataFrame({"id": [1, 2, 3], "time": [5, 6, 7], "label": [0, 1, 0], "is_test": [False, False, True]})
    partitioned(frame[["id"]])
    frame.to_csv("t.csv", index=False)
    (rows,) = Targets.open("t.csv", Graph.open(Folder("g")), None, labelled=True).batches()
    assert rows.columns["split"].to_pylist() == [TRAIN, TRAIN, TEST]


def test_words_give_the_split_under_any_name_unless_there_is_a_choice():
    frame = pd.DataFrame({"id": [1, 2, 3], "usage": ["Train", "test", "val"], "by": ["train", "bus", "car"]})
    assert partitioned(frame)["split"] == [TRAIN, TEST, VAL]
    frame["second"] = ["test", "train", "train"]
    with pytest.raises(sagepipe.InputError, match="several columns that hold a split: usage, second"):
        partitioned(frame)
    assert partitioned(frame, split_column="second")["split"] == [TEST, TRAIN, TRAIN]


def test_other_usual_words_give_the_split_too():
    frame = pd.DataFrame({"id": [1, 2, 3, 4], "dataset": ["training", "eval", "testing", "holdout"]})
    assert partitioned(frame)["split"] == [TRAIN, VAL, TEST, TEST]


def test_what_only_sounds_like_a_split_is_left_alone():
    frame = pd.DataFrame({"id": range(100)})
    by_hash = partitioned(frame)["split"]
    assert partitioned(frame.assign(is_valid=HELD_OUT, test=np.arange(100), is_test=False))["split"] == by_hash
    assert partitioned(frame.assign(is_test=HELD_OUT), split_column="")["split"] == by_hash


@pytest.mark.parametrize("columns", [{"split": ["train", "test", "train"]}, {"is_test": [0, 1, 0]}], ids=" ".join)
def test_edges_have_their_split_too(columns):
    edges = pd.DataFrame({"src": [1, 2, 3], "dst": [2, 3, 4]} | columns)
    partitioned(edges=edges)
    assert Graph.open(Folder("g")).edges.split == {"train": 2, "val": 0, "test": 1}
    partitioned(edges=edges, edge_split_column="")
    assert Graph.open(Folder("g")).edges.split is None


def test_no_hint_or_pattern_makes_a_feature_of_a_label_a_split_or_a_time(said):
    nodes = pd.DataFrame({"id": [1, 2], "label": [0, 1], "fold": [3, 4], "age": [5, 6]})
    edges = pd.DataFrame({"src": [1], "dst": [2], "ts": [1_700_000_000], "amount": [2.5], "day": ["2026-01-31"]})
    partitioned(nodes, edges, label_column="")
    assert "not used as features: age." in said.text
    assert "To use amount, give" in said.text
    assert "give --time-column day, and any labels with their times in --targets" in said.text
    assert partitioned(nodes.drop(columns="fold"), label_column="", feature_columns="*")["features"] == [[5], [6]]
