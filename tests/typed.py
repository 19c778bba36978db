"""A small typed graph to test on, and ways to read what the product makes of it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

import sagepipe
from tests.graphs import read_embeddings

TASTES = 4
SIZES = {"item": 120, "tag": 12, "user": 200}


class Shop:
    """Users buy items of their own taste, and follow users who share it. Items have tags, features and labels.

    Every type's ids are 0, 1, 2..., and a node's taste is its id modulo 4. Change it, then `write` or `partition` it.
    """

    def __init__(self, seed=0):
        random = np.random.default_rng(seed)

        def pairs(src, dst, each):
            """Distinct, and mostly within a taste. Every node of both types is in one."""
            left = np.repeat(np.arange(SIZES[src]), each)
            right = (left + (random.random(len(left)) < 0.1)) % TASTES + TASTES * random.integers(
                SIZES[dst] // TASTES, size=len(left)
            )
            rows = np.unique(np.stack([left, right], 1)[(left != right) | (src != dst)], axis=0)
            return {"src": rows[:, 0], "dst": rows[:, 1]}

        items = np.arange(SIZES["item"])
        features = random.normal(size=(len(items), 5)) + 0.3 * np.eye(TASTES, 5)[items % TASTES]
        split = random.choice(["train", "val", "test"], len(items), p=[0.5, 0.25, 0.25])
        self.tables = {
            "item": {"id": items, "features": features.astype(np.float32), "label": items % TASTES, "split": split},
            "bought": pairs("user", "item", 12),
            "follows": pairs("user", "user", 2),
            "has": pairs("item", "tag", 2),
        }
        self.tables["bought"]["split"] = random.choice(
            ["train", "val", "test"], len(self.tables["bought"]["src"]), p=[0.8, 0.1, 0.1]
        )
        self.schema = {
            "nodes": {"item": {"path": "item.parquet"}},
            "edges": {
                "bought": {
                    "path": "bought.parquet",
                    "src-type": "user",
                    "dst-type": "item",
                    "edge-split-column": "split",
                },
                "follows": {"path": "follows.parquet", "src-type": "user", "dst-type": "user", "directed": True},
                "has": {"path": "has.parquet", "src-type": "item", "dst-type": "tag"},
            },
        }

    def keep(self, table, rows):
        self.tables[table] = {name: column[rows] for name, column in self.tables[table].items()}

    def write(self, folder):
        """Returns the path of the schema."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, columns in self.tables.items():
            pq.write_table(
                pa.table({key: list(v) if v.ndim == 2 else v for key, v in columns.items()}), folder / f"{name}.parquet"
            )
        (folder / "schema.yaml").write_text(yaml.safe_dump(self.schema))
        return folder / "schema.yaml"

    def partition(self, folder, **settings):
        sagepipe.partition(schema=self.write(folder / "tables"), out=folder / "graph", **{"parts": 3} | settings)
        return folder / "graph"

    def bought(self, *splits):
        """[users, items] booleans, of some splits or all."""
        table, matrix = self.tables["bought"], np.zeros((SIZES["user"], SIZES["item"]), bool)
        rows = np.isin(table["split"], splits or ["train", "val", "test"])
        matrix[table["src"][rows], table["dst"][rows]] = True
        return matrix

    def dgl_graph(self, *splits):
        """With the purchases of some splits, or all."""
        edges = {}
        for name, entry in self.schema["edges"].items():
            src, dst = (
                np.nonzero(self.bought(*splits))
                if name == "bought"
                else (self.tables[name]["src"], self.tables[name]["dst"])
            )
            src, dst = torch.tensor(src), torch.tensor(dst)
            edges[entry["src-type"], name, entry["dst-type"]] = src, dst
            if not entry.get("directed"):
                edges[entry["dst-type"], f"rev_{name}", entry["src-type"]] = dst, src
        return sagepipe.import_dgl().heterograph(edges, SIZES)


def vectors_by_type(folder):
    """Each type's embeddings, in the order of their ids."""
    return {path.name.removeprefix("type="): read_embeddings(path)[1] for path in sorted(folder.glob("type=*"))}


def embed_types(graph, model, out, **settings):
    sagepipe.embed(graph=graph, model=model, out=out, **{"device": "cpu"} | settings)
    return vectors_by_type(out)


def top_lists(folder):
    """Each source's rows of (dst, score) in the order of their ranks, which must be 1, 2, 3..."""
    lists = {}
    for row in pq.read_table(folder).sort_by([("src", "ascending"), ("rank", "ascending")]).to_pylist():
        lists.setdefault(row["src"], []).append((row["dst"], row["score"]))
        assert row["rank"] == len(lists[row["src"]])
    return lists


def assert_top_k(folder, scores, left_out, k, sources=None):
    """The folder has the best `k` of each row of `scores`, but for those `left_out`."""
    lists, scores = top_lists(folder), np.where(left_out, -np.inf, scores)
    assert list(lists) == (sources or list(range(len(scores))))
    for src, found in lists.items():
        dst, values = map(np.array, zip(*found, strict=True))
        assert len(set(dst)) == len(dst)
        np.testing.assert_allclose(values, np.sort(scores[src][~left_out[src]])[::-1][:k], atol=1e-5)
        np.testing.assert_allclose(values, scores[src, dst], atol=1e-5)
