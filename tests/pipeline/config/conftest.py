"""Small tables of each kind, and their graphs, for the tests of plans."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sagepipe
from tests.graphs import communities, write_tables
from tests.timed import Bank
from tests.typed import Shop


@dataclass
class Lake:
    """`tables` has, for each kind of graph, the flags that name and read its tables."""

    folder: Path
    tables: dict[str, dict]
    targets: Path  # of "bank"
    numbered_targets: Path  # of "counted"

    def graph(self, kind):
        out = self.folder / "graphs" / kind
        if not out.exists():
            sagepipe.partition(**self.tables[kind], out=out, parts=1, quiet=True)
        return out


@pytest.fixture(scope="session")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    nodes, edges = communities(nodes=60, edges=300, features=4)
    edges |= {"weight": np.ones(300), "step": np.arange(300)}
    classes = write_tables(folder / "classes", nodes, edges)
    labels = {"numbers": nodes["label"] + 0.5, "words": nodes["label"].astype(str).astype(object) + "x"}
    tables = {name: write_tables(folder / name, nodes | {"label": column}, edges) for name, column in labels.items()}
    tables |= {
        "classes": classes,
        "lists": write_tables(folder / "lists", nodes | {"label": nodes["label"][:, None]}, edges),
        "wide": write_tables(folder / "wide", *communities(nodes=60, edges=300, features=130)),
        "unlabelled": classes | {"label_column": ""},
        "weighted": classes | {"weight_column": "weight"},
        "counted": classes | {"time_column": "step"},  # times that are plain numbers
        "edges only": {"edges": classes["edges"]},
        "two types": {"edges": classes["edges"], "src_type": "user", "dst_type": "item"},
        "shop": {"schema": Shop().write(folder / "shop")},
        "bank": {"schema": Bank().write(folder / "bank")},
    }
    rows = np.arange(60)
    pd.DataFrame({"id": rows, "time": 5 * rows + 1, "label": rows % 2}).to_parquet(folder / "numbered.parquet")
    return Lake(folder, tables, folder / "bank" / "targets.parquet", folder / "numbered.parquet")


@pytest.fixture
def no_workers(monkeypatch):
    """Fails the test if a job gets as far as its workers."""
    monkeypatch.setattr("jobs.cluster.launcher.Launcher.run_on_workers", lambda *_: pytest.fail("Work began."))
