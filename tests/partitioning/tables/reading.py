"""Partitions small tables, and returns what the graph stores of them."""

import pandas as pd

import sagepipe
from partitioning.formats.graph import Graph, category_column
from partitioning.io import Folder
from tests.graphs import stored

ONE_EDGE = pd.DataFrame({"src": [1], "dst": [2]})


def partitioned(nodes=None, edges=ONE_EDGE, **settings):
    """Returns the content of the graph `g`, with a list for each categorical column."""
    sagepipe.partition(nodes=nodes, edges=edges, out="g", overwrite=True, directed=True, parts=1, **settings)
    content = stored("g")
    node_set = Graph.open(Folder("g")).nodes
    table = node_set.read(0).sort_by("id")
    return content | {name: table[category_column(name)].to_pylist() for name in node_set.categorical_columns}
