"""python -m benchmarks.daily_files FOLDER OUT

A shop's sales as one CSV file a day, and what a pandas user does to make an edge table of them. Prints its counts.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

DAYS, ROWS = 305, 542_000
PARTITION_FLAGS = (
    *("--src-column", "customer", "--src-type", "user", "--dst-column", "product", "--dst-type", "item"),
    *("--time-column", "time", "--edge-feature-columns", "quantity,price"),
)


def write_daily_files(folder: Path) -> None:
    """Writes eight columns, with codes that are mostly digits and descriptions that need quotes."""
    random = np.random.default_rng(0)
    codes = np.array([f"{10000 + number}{'A' * (number % 5 == 0)}" for number in range(4000)])
    descriptions = np.array([f"Set of {number}{',' * (number % 9 == 0)} tins" for number in range(4000)])
    product = random.integers(len(codes), size=ROWS)
    minutes = np.sort(random.integers(DAYS * 24 * 60, size=ROWS))
    sales = pd.DataFrame(
        {
            "invoice": 500_000 + np.arange(ROWS) // 20,
            "product": codes[product],
            "description": descriptions[product],
            "quantity": random.integers(1, 50, ROWS),
            "time": np.datetime64("2024-01-01T00:00") + minutes,
            "price": random.integers(10, 2000, ROWS) / 100,
            "customer": random.integers(12_000, 16_400, ROWS),
            "country": random.choice(["United Kingdom", "France", "Germany"], ROWS),
        }
    )
    folder.mkdir(parents=True)
    for day, of_day in sales.groupby(sales["time"].dt.date):
        of_day.to_csv(folder / f"{day}.csv", index=False)


def main() -> None:
    folder, out = map(Path, sys.argv[1:])
    columns = ["customer", "product", "time", "quantity", "price"]
    days = [pd.read_csv(file, usecols=columns, dtype={"product": str}) for file in sorted(folder.glob("*.csv"))]
    sales = pd.concat(days).dropna(subset=["customer", "product"])
    sales["time"] = pd.to_datetime(sales["time"])
    for end in ("customer", "product"):
        sales[end] = pd.factorize(sales[end])[0]
    sales.sort_values(["product", "time"]).to_parquet(out)
    print(json.dumps({"edges": len(sales)}))


if __name__ == "__main__":
    main()
