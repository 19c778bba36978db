import json

import numpy as np
import pytest

import sagepipe
from jobs.report import figures
from tests.graphs import communities, write_tables


class Lake:
    """Tables that change from night to night, a model of the first night's, and a root."""

    def __init__(self, folder, model):
        self.folder, self.model, self.root = folder, model, folder / "root"
        self.nodes, self.edges = communities()
        self._random = np.random.default_rng(1)
        self.write()

    def write(self):
        self.tables = write_tables(self.folder, self.nodes, self.edges, shards=4)

    def change(self, rows=30):
        """Rewires a few edges."""
        self.edges["dst"][self._random.choice(len(self.edges["dst"]), rows)] = self._random.choice(
            self.nodes["id"], rows
        )
        self.write()

    def night(self, day, **settings):
        return sagepipe.nightly(
            **self.tables, date=f"2026-03-{day:02}", **{"model": self.model, "root": self.root} | settings
        )

    def latest(self):
        return int(json.loads((self.root / "_latest.json").read_text())["date"][-2:])

    def days(self):
        return sorted(int(path.name[-2:]) for path in self.root.glob("date=*"))


@pytest.fixture(autouse=True)
def quick_nights(two_parts, monkeypatch):
    """Leaves out the two figures of a night's report that show nothing of its tables. tests/jobs/report draws them."""
    monkeypatch.setattr(figures, "curves", lambda _model: "")
    monkeypatch.setattr(figures, "times", lambda _seconds: "")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    sagepipe.run(**write_tables(folder, *communities()), out=folder / "out", parts=2, dim=16, epochs=20, no_report=True)
    return folder / "out"


@pytest.fixture
def lake(tmp_path, trained):
    return Lake(tmp_path, trained / "model")
