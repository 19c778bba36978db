"""The kind of a feature column: from its cells at first, and from training after that."""

import datetime
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from partitioning.construct.partition import build_graph
from partitioning.construct.plan import BuildPlan, InputTables
from partitioning.formats.graph import CATEGORIES, Graph, category_column
from partitioning.formats.id_hashes import hash_ids
from partitioning.io import Folder, PartitionSettings
from partitioning.schema.schema import Schema, Source
from partitioning.tables.fragments import ReadOptions
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table
from pipeline.config.model_fit import check_fit
from tests.partitioning.tables.reading import partitioned

pytestmark = pytest.mark.usefixtures("workspace")
JANUARY_8 = datetime.datetime(2024, 1, 8, tzinfo=datetime.UTC)
COLUMNS = "amount,vector,code,tags,opened"
TRAINING = '1.5,"[1, 2]",A7,"[a, b]",2024-01-08'


def as_trained(nodes, edges, trained):
    """Partitions later tables as `nightly` and `model.embed` do, given the manifest of the earlier ones."""
    node_source = Source([str(Path(nodes).absolute())], trained.node_types["node"].tables)
    edge_source = Source([str(Path(edges).absolute())], trained.relations["edge"].tables)
    inputs = InputTables.find(Schema(False, {"node": node_source}, {"edge": edge_source}))
    plan = BuildPlan.of(inputs, PartitionSettings(parts=1), trained)
    return Graph(Folder("later"), build_graph(plan, Folder("later"), lambda tasks: (task() for task in tasks)))


def write_csv(cells):
    Path("n").write_text(f"id,{COLUMNS}\n1,{cells}\n2,{cells}\n")
    Path("e").write_text(f"src,dst,{COLUMNS}\n1,2,{cells}\n")


@pytest.fixture
def trained():
    write_csv(TRAINING)
    partitioned("n", "e", feature_columns=COLUMNS, edge_feature_columns="*")
    return Graph.open(Folder("g")).manifest


class Untrained:
    """What `check_fit` asks of a model, from the graph that it would have been trained on."""

    def __init__(self, manifest):
        self.settings = {}
        self._manifest = manifest

    def __getattr__(self, name):
        return getattr(self._manifest, name)


@pytest.mark.parametrize("missing", ["csv", pa.null(), pa.float64(), pa.string()], ids=str)
def test_an_empty_column_keeps_its_kind(trained, missing):
    write_csv(",,,,")
    if missing != "csv":
        empty = dict.fromkeys(COLUMNS.split(","), pa.nulls(2, missing))
        pq.write_table(pa.table({"id": [1, 2]} | empty), "n")
        pq.write_table(pa.table({"src": [1, 2], "dst": [2, 1], "new": [1, 2]} | empty), "e")
    graph = as_trained("n", "e", trained)
    check_fit(graph, Folder("model"), Untrained(trained))
    assert np.isnan(graph.nodes.read_features(0)).all()
    assert np.isnan(graph.nodes.read_timestamps(range(1))).all()
    assert not next(graph.edges.read(0)).edata[CATEGORIES].any()


@pytest.mark.parametrize(("cell", "code"), [("007", "007"), ("5003.0", "5003"), ("2024-01-08", "2024-01-08")])
def test_a_category_stays_one_whatever_its_cells_look_like(trained, cell, code):
    write_csv(TRAINING.replace("A7", cell))
    graph = as_trained("n", "e", trained)
    check_fit(graph, Folder("model"), Untrained(trained))
    nodes = graph.nodes.read(0)
    assert nodes[category_column("code")].to_pylist() == [code] * 2
    assert nodes[category_column("tags")].to_pylist() == [["a", "b"]] * 2
    assert next(graph.edges.read(0)).edata[CATEGORIES][0, 0] == hash_ids(pa.array([code])).view(np.int64)[0]


def test_a_number_never_becomes_a_category(trained):
    write_csv(TRAINING.replace("1.5", "none given"))
    with pytest.raises(sagepipe.InputError, match="row 1: column 'amount' holds numbers, but 'none given'"):
        as_trained("n", "e", trained)


def test_a_model_of_an_earlier_release_gets_codes_as_it_learnt_them(trained):
    older = replace(trained, node_types={"node": replace(trained.node_types["node"], plain_codes=False)})
    write_csv(TRAINING.replace("A7", "5003.0"))
    assert as_trained("n", "e", older).nodes.read(0)[category_column("code")].to_pylist() == ["5003.0"] * 2


@pytest.mark.parametrize(
    "codes", [[5003, None, 10**15], [5003.0, np.nan, 1e15], ["5003.0", "", f"{10**15}.0"]], ids=str
)
def test_a_code_has_one_spelling(codes):
    graph = partitioned(pa.table({"id": [1, 2, 3], "code": codes}), categorical_columns="code")
    assert graph["code"] == ["5003", None, str(10**15)]


@pytest.mark.parametrize("flags", [[True, False], ["True", "FALSE"]], ids=str)
def test_a_boolean_category_has_one_spelling(flags):
    assert partitioned(pa.table({"id": [1, 2], "vip": flags}), categorical_columns="vip")["vip"] == ["true", "false"]


def test_dates_may_start_with_missing_ones_in_any_file():
    Path("n").mkdir()
    Path("n/1").write_text("id,opened\n1,NULL\n")
    Path("n/2").write_text("id,opened\n2,NA\n3,2024-01-08\n")
    partitioned("n", feature_columns="opened")
    times = Graph.open(Folder("g")).nodes.read_timestamps(range(1))
    np.testing.assert_array_equal(np.sort(times[:, 0]), [JANUARY_8.timestamp(), np.nan, np.nan])


@pytest.mark.parametrize("date", ["01/26/2024", "26.01.2024", "2024/1/26 9:30", "26-Jan-24", "January 26, 2024"])
def test_dates_in_another_form_are_no_categories(date):
    with pytest.raises(sagepipe.InputError, match=f"not in ISO 8601, such as '{date}'"):
        partitioned(pd.DataFrame({"id": [1, 2], "opened": date}), feature_columns="opened")


@pytest.mark.parametrize(
    ("zone", "recorded", "kind"), [("UTC", False, "zoned"), ("UTC", True, "zoned"), (None, True, "local")]
)
def test_int96_keeps_its_date_and_zone(zone, recorded, kind):
    far = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)  # past the last that nanoseconds can count
    table = pa.table({"id": [1, 2], "ends": pa.array([JANUARY_8, far], pa.timestamp("us", zone))})
    pq.write_table(table, "n", use_deprecated_int96_timestamps=True, store_schema=recorded)
    Path("e").write_text("src,dst\n1,2\n")
    partitioned("n", "e", feature_columns="ends")
    graph = Graph.open(Folder("g"))
    assert graph.manifest.timeline.kind == kind
    read = Table.open("n", list_files("n"), ReadOptions(("id",))).head(["ends"], 2)
    assert read["ends"].equals(table["ends"].combine_chunks())
    local = replace(graph.manifest, timeline=replace(graph.manifest.timeline, kind="local"))
    assert as_trained("n", "e", local).manifest.timeline.kind == "local"
