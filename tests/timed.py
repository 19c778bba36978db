"""A small timed graph to test on, with every kind of feature, and ways to read what the product makes of it."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import yaml

import sagepipe

START = pd.Timestamp("2025-01-01")
SMALL = {"dim": 8, "dropout": 0, "epochs": 1, "fanouts": "4,3", "batch_size": 64, "device": "cpu", "no_report": True}


def day(number):
    return START + pd.to_timedelta(number, "D")


class Bank:
    """Over 100 days, accounts pay shops and each other. Many events share a day. Owning a device has no time."""

    def __init__(self, seed=0, accounts=60):
        random = self._random = np.random.default_rng(seed)
        self.tables = {
            "account": self._accounts(np.arange(accounts), day(random.integers(-300, 40, accounts))),
            "paid": self._payments(900, accounts, 12, 0),
            "sent": self._payments(300, accounts, accounts, 0)[["src", "dst", "at"]],
            "owns": pd.DataFrame({"src": np.arange(accounts), "dst": random.integers(9, size=accounts)}),
        }
        times = random.integers(5, 100, 400)
        self.targets = pd.DataFrame(
            {
                "id": random.integers(accounts, size=400),
                "time": day(times),
                "label": random.random(400) < 0.4,
                "split": np.array(["train", "val", "test"])[np.searchsorted([50, 70], times, "right")],
            }
        )
        self.targets = self.targets.drop_duplicates(["id", "time"], ignore_index=True)
        timed = {"src-type": "account", "time-column": "at"}
        self.schema = {
            "nodes": {"account": {"feature-columns": ["income", "opened", "tags"], "static": True}},
            "edges": {
                "paid": timed | {"dst-type": "shop", "edge-feature-columns": ["amount", "channel", "notes", "booked"]},
                "sent": timed | {"dst-type": "account", "both-directions": True},
                "owns": {"src-type": "account", "dst-type": "device", "static": True},
            },
        }

    def _words(self, count, words):
        return [[word for word in words if self._random.random() < 0.4] for _ in range(count)]

    def _accounts(self, ids, opened):
        return pd.DataFrame(
            {
                "id": ids,
                "income": self._random.normal(size=len(ids)),
                "opened": opened,
                "tags": self._words(len(ids), "abc"),
            }
        )

    def _payments(self, count, sources, destinations, first_day, words="xyz"):
        random, days = self._random, self._random.integers(first_day, 100, count)
        return pd.DataFrame(
            {
                "src": random.integers(sources, size=count),
                "dst": random.integers(destinations, size=count),
                "at": day(days),
                "amount": np.where(random.random(count) < 0.1, np.nan, random.lognormal(first_day / 10, size=count)),
                "channel": random.choice(list(words), count),
                "notes": self._words(count, words),
                "booked": day(days + random.integers(-5, 5, count)),
            }
        )

    def with_versions(self):
        """Gives each account a version from before day 0, and most of them several more."""
        random = np.random.default_rng(0)
        ids = np.concatenate([np.arange(60), random.integers(50, size=200)])
        days = np.concatenate([np.full(60, -5), random.integers(100, size=200)])
        accounts = self._accounts(ids, day(random.integers(-300, 40, 260)))
        accounts["since"] = day(days) + pd.to_timedelta(random.integers(1, 24, 260), "h")
        self.tables["account"] = accounts.drop_duplicates(["id", "since"]).sample(frac=1, random_state=0)
        self.schema["nodes"]["account"] = {"feature-columns": ["income", "opened", "tags"], "time-column": "since"}
        return self

    def rewrite_from(self, number):
        """Replaces all events from a day on by more, with other amounts and words, and with new accounts and shops."""
        accounts, time = len(self.tables["account"]), day(number)
        for name, destinations in {"paid": 30, "sent": accounts + 25}.items():
            old, new = self.tables[name], self._payments(700, accounts + 25, destinations, number, "uvx")
            self.tables[name] = pd.concat([old[old["at"] < time], new[old.columns]], ignore_index=True)
        later = self._accounts(np.arange(accounts, accounts + 25), time).assign(income=50.0)
        self.tables["account"] = pd.concat([self.tables["account"], later], ignore_index=True)
        self.targets.loc[self.targets["time"] >= time, "label"] ^= True
        return self

    def write(self, folder):
        """Returns the path of the schema. The targets are beside it."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in {**self.tables, "targets": self.targets}.items():
            table.to_parquet(folder / f"{name}.parquet", index=False)
        schema = {
            part: {name: keys | {"path": f"{name}.parquet"} for name, keys in entries.items()}
            for part, entries in self.schema.items()
        }
        (folder / "schema.yaml").write_text(yaml.safe_dump(schema))
        return folder / "schema.yaml"

    def partition(self, folder, **settings):
        """Returns the graph and the targets."""
        sagepipe.partition(
            schema=self.write(folder), out=folder / "graph", target_type="account", **{"parts": 3} | settings
        )
        return folder / "graph", folder / "targets.parquet"


def embedded(graph, model, out, **settings):
    """The rows that `embed` writes for accounts, sorted by id and any time."""
    sagepipe.embed(graph=graph, model=model, out=out, **{"device": "cpu"} | settings)
    return rows_in(out / "type=account" if (out / "type=account").exists() else out)


def rows_in(folder):
    rows = pq.read_table(folder, partitioning=None).to_pandas()
    return rows.sort_values([name for name in ("id", "time") if name in rows]).reset_index(drop=True)


def assert_same_rows(one, other, atol=1e-5):
    assert len(one) and one["id"].tolist() == other["id"].tolist()
    for name in {"embedding", "probabilities"} & set(one) & set(other):
        np.testing.assert_allclose(np.stack(one[name]), np.stack(other[name]), atol=atol)
