"""Ids of every spelling, and the rows of an edge table that are no edge."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from tests.partitioning.tables.reading import partitioned

pytestmark = pytest.mark.usefixtures("workspace")
ORDERS = {
    "floats": pd.DataFrame({"src": [17850.0, np.nan, 13047.0, np.nan], "dst": [1, 2, 2, 1]}),
    "floats as text": pd.DataFrame({"src": ["17850.0", "nan", "13047.0", ""], "dst": [1, 2, 2, 1]}),
    "csv of pandas": "src,dst\n17850.0,1\n,2\n13047.0,2\n,1\n",
    "csv of R": "src,dst\n17850,1\nNA,2\n13047,2\nNA,1\n",
}


@pytest.mark.parametrize("nodes", [None, pd.DataFrame({"id": [1.0, 2, 13047, 17850]})], ids=["ends", "table"])
@pytest.mark.parametrize("writer", ORDERS)
def test_the_orders_of_guests_are_dangling(writer, nodes):
    edges = ORDERS[writer]
    if isinstance(edges, str):
        Path("e").write_text(edges)
        edges = "e"
    message = r"2 of 4 edge rows .* no id at one end.* dangling.*row 2: column 'src'.*--max-dangling from 0.01 to 0.5"
    with pytest.raises(sagepipe.InputError, match=message):
        partitioned(nodes, edges)
    graph = partitioned(nodes, edges, max_dangling=0.5)
    assert graph["id"] == [1, 2, 13047, 17850]
    assert graph["edges"] == [(13047, 2), (17850, 1)]
    assert sagepipe.info("g")["dropped"]["dangling"] == 2


def test_a_word_for_no_id_is_no_node_but_namibia_is():
    edges = pd.DataFrame({"src": ["ann", "NULL", None], "dst": ["bo", "bo", "bo"]})
    assert partitioned(edges=edges, max_dangling=1)["id"] == ["ann", "bo"]
    assert partitioned(edges=pd.DataFrame({"src": ["NA"], "dst": ["ZA"]}))["edges"] == [("NA", "ZA")]


def test_a_type_that_no_row_has_an_id_of_is_refused():
    with pytest.raises(sagepipe.InputError, match="has the id of a user"):
        partitioned(edges=pd.DataFrame({"src": [None], "dst": [1]}), src_type="user", dst_type="item", max_dangling=1)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (pa.array([1.0, 2.5]), "row 2: column 'src' holds 2.5"),
        (pa.array([1.0, 2.0**53]), "lost its last digits"),
        (pa.array([1.0, 2.0**24], pa.float32()), "lost its last digits"),
    ],
)
def test_floats_that_are_no_ids_are_refused(ids, message):
    with pytest.raises(sagepipe.InputError, match=message):
        partitioned(edges=pa.table({"src": ids, "dst": [3, 4]}))


def test_a_uuid_matches_its_text():
    ids = [uuid.UUID(bytes=np.random.default_rng(seed).bytes(16)) for seed in range(3)]
    ends = pa.array([ids[0].bytes, None, ids[1].bytes, ids[2].bytes], pa.uuid())
    pq.write_table(pa.table({"src": ends[:3], "dst": ends[1:]}), "e.parquet")
    Path("n").write_text("id\n" + "\n".join(map(str, ids)))
    assert partitioned("n", "e.parquet", max_dangling=1)["edges"] == [(str(ids[1]), str(ids[2]))]


def test_only_a_weight_of_zero_is_no_link():
    edges = pd.DataFrame({"src": [1, 1, 2], "dst": [2, 3, 4], "w": [1, 0, 1e-60]})
    graph = partitioned(edges=edges, weight_column="w")
    assert graph["id"] == [1, 2, 3, 4]
    assert graph["edges"] == [(1, 2), (2, 4)]
    assert sagepipe.info("g")["dropped"] == {"dangling": 0, "self_loop": 0, "zero_weight": 1, "duplicate": 0}
    with pytest.raises(sagepipe.InputError, match="too small for float32"):
        partitioned(edges=edges.assign(w=1e-60), weight_column="w")
