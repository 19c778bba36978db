"""An Arrow table in memory is read as the same rows in a Parquet file are."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from partitioning.io import InputError
from partitioning.schema.frames import as_table
from partitioning.tables.fragments import ReadOptions, read_batches
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table


def columns_of(table, names):
    batches = list(read_batches(table.fragments, names, rows=2))
    return {name: [value for batch in batches for value in batch.columns[name].to_pylist()] for name in names}


def test_ids_labels_and_positions_are_read_as_from_parquet(tmp_path):
    rows = pa.table({"ID": ["7.0", "8.0", "9.0"], "label": ["a", "NA", "b"], "x": [0.5, 1.5, None]})
    rows = pa.concat_tables([rows.slice(0, 1), rows.slice(1)])
    url = str(tmp_path / "nodes.parquet")
    pq.write_table(rows, url)
    options = ReadOptions(("id",), label="label", others=("3",))
    for table in Table.in_memory("nodes", rows, options), Table.open(url, list_files(url), options):
        found = columns_of(table, ["id", "label", "3"])
        assert found == {"id": [7, 8, 9], "label": ["a", None, "b"], "3": [0.5, 1.5, None]}
        assert table.fragments[0].pinned == {"3": "x"}


@pytest.mark.parametrize(("values", "is_id"), [([0.5, 1.5], True), ([3.0, 4.0], False)])
def test_an_index_is_the_id_only_if_no_column_could_be(values, is_id):
    rows = as_table(pd.DataFrame({"x": values}, index=[20, 10]), "nodes")
    table = Table.in_memory("nodes", rows, ReadOptions(("id",), index_may_be_id=True))
    assert (table.fragments[0].find("id") is not None) == is_id


def test_rows_can_be_numbered_and_an_error_has_the_tables_name():
    table = Table.in_memory("nodes.user", pa.table({"x": [5, 6, 7]}), ReadOptions(("id",), first_id=1))
    assert columns_of(table, ["id"]) == {"id": [1, 2, 3]}
    with pytest.raises(InputError, match=r"^nodes\.user: column 'id' has the id 'x'"):
        rows = pa.table({"id": ["1.0"] * 1000 + ["x"]})
        columns_of(Table.in_memory("nodes.user", rows, ReadOptions(("id",))), ["id"])
