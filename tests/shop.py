"""A made-up database, and its labels by brute force."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml

START = pd.Timestamp("2025-01-01")
TABLES = {
    "customers": {"path": "customers.parquet", "key": "customer", "time-column": "joined", "feature-columns": ["age"]},
    "products": {"key": "sku"},
    "orders": {"path": "orders.parquet", "key": "order", "time-column": "at", "references": {"customer": "customers"}},
    "lines": {
        "path": "lines.parquet",
        "time-from": "order",
        "references": {"order": "orders", "sku": "products"},
        "feature-columns": ["quantity", "price"],
    },
    "returns": {
        "path": "returns.parquet",
        "time-from": "order",
        "references": {"order": "orders"},
        "feature-columns": ["reason"],
    },
}
QUESTION = {"entity": "customers", "events": "lines", "label": "sum(quantity * price)", "horizon": "20 days"}
QUESTION |= {"val-from": "2025-05-01", "test-from": "2025-06-01"}


def shop(seed=0, orders=400, days=200):
    """Its orders have guests, which make the customers floats. Some lie at the very start of a window."""
    rng = np.random.default_rng(seed)
    joined = START + pd.to_timedelta(rng.integers(-2400, 2400, 30), "h")
    customer = np.where(rng.random(orders) < 0.1, np.nan, rng.integers(100, 130, orders))
    at = START + pd.to_timedelta(rng.integers(0, days * 8, orders) * 3, "h")
    lines = {"order": rng.integers(0, orders, 3 * orders), "sku": rng.choice(list("abcdefghijkl"), 3 * orders)}
    lines |= {"quantity": rng.integers(1, 4, 3 * orders), "price": rng.uniform(1, 50, 3 * orders)}
    returns = {"order": rng.integers(0, orders, orders // 2), "reason": rng.choice(["late", "broken"], orders // 2)}
    return {
        "customers": pd.DataFrame({"customer": range(100, 130), "joined": joined, "age": rng.integers(18, 80, 30)}),
        "orders": pd.DataFrame({"order": range(orders), "at": at, "customer": customer}),
        "lines": pd.DataFrame(lines),
        "returns": pd.DataFrame(returns),
    }


def write(folder, frames, tables=TABLES, **question):
    """Writes the frames and a schema with the question `q`, whose keys may be changed or, with None, left out."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.to_parquet(folder / f"{name}.parquet", index=False, row_group_size=150)
    keys = QUESTION | {key.replace("_", "-"): value for key, value in question.items()}
    keys = {key: value for key, value in keys.items() if value is not None}
    (folder / "schema.yaml").write_text(yaml.safe_dump({"tables": tables, "questions": {"q": keys}}, sort_keys=False))
    return folder / "schema.yaml"


def with_keys(name, **keys):
    return TABLES | {name: TABLES.get(name, {}) | {key.replace("_", "-"): value for key, value in keys.items()}}


def brute_force(frames, label, times, horizon, active=None):
    """Returns the label of each (customer, time), by looking at every line for each."""
    events = frames["lines"].merge(frames["orders"])
    labels = {}
    for time in times:
        ahead = events[(events["at"] >= time) & (events["at"] < time + horizon)]
        asked = events[(events["at"] >= time - active) & (events["at"] < time)] if active else ahead
        existing = frames["customers"].query("joined < @time")["customer"]
        for customer in set(asked["customer"]) & set(existing):
            value = label(ahead[ahead["customer"] == customer])
            if not pd.isna(value):
                labels[int(customer), time] = value
    return labels
