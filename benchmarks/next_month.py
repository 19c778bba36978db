"""python -m benchmarks.next_month SALES [--seeds 0,1,2]

Times a whole `run --recommend 10` on a shop's orders before its last month, and scores the lists that it writes against
what known customers bought in that month. The peers are what a user would write in pandas and scikit-learn. SALES is
the Online Retail table, of which the lines with a customer and a positive quantity count.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.measure import timed_command
from benchmarks.tables import table

K = 10
CUTOFF = pd.Timestamp("2011-11-09")
MONTH = pd.Timedelta(days=30)
PAIR = ["src", "dst"]


def read_orders(path: Path) -> pd.DataFrame:
    sales = pd.read_parquet(path).dropna(subset="CustomerID").query("Quantity > 0")
    return pd.DataFrame({"src": sales["CustomerID"].astype(int), "dst": sales["StockCode"], "at": sales["InvoiceDate"]})


def recall(lists: pd.DataFrame, wanted: pd.DataFrame) -> float:
    """Returns the mean, over the customers in `wanted`, of the share of their pairs that their top K have."""
    top = lists.sort_values("score", ascending=False, kind="stable").groupby("src").head(K)
    found = wanted.merge(top, on=PAIR, how="left")
    return float(found["score"].notna().groupby(found["src"]).mean().mean())


def candidates(orders: pd.DataFrame, now: pd.Timestamp) -> pd.DataFrame:
    """Returns each customer's own items and the 50 that are most popular of late, with what trees could learn from."""
    orders = orders[orders["at"] < now]
    age = (now - orders["at"]).dt.total_seconds() / 86400
    weights = {f"half_life_{days}": 0.5 ** (age / days) for days in (14, 90, np.inf)}
    orders = orders.assign(age=age, **weights)
    pairs = orders.groupby(PAIR).agg({"age": "min"} | dict.fromkeys(weights, "sum"))
    items = orders.groupby("dst")[list(weights)].sum().add_prefix("item_")
    items["repeat_rate"] = 1 - pairs.groupby("dst").size() / items["item_half_life_inf"]
    customers = orders.groupby("src")[list(weights)].sum().add_prefix("customer_")
    popular = pd.MultiIndex.from_product([customers.index, items["item_half_life_14"].nlargest(50).index])
    return pairs.reindex(pairs.index.union(popular)).join(items).join(customers)


def peers(orders: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns each peer's scores. The trees learn from the two months before."""
    today = candidates(orders, CUTOFF)
    rows = []
    labels = []
    for start in (CUTOFF - MONTH, CUTOFF - 2 * MONTH):
        bought = orders[orders["at"].between(start, start + MONTH, "left")]
        of_buyers = candidates(orders, start)
        of_buyers = of_buyers[of_buyers.index.isin(bought["src"], level="src")]
        rows.append(of_buyers)
        labels.append(of_buyers.index.isin(pd.MultiIndex.from_frame(bought[PAIR])))
    trees = HistGradientBoostingClassifier(random_state=0).fit(pd.concat(rows), np.concatenate(labels))
    popularity = today["item_half_life_14"]
    scores = {
        "popular of late": popularity,
        "buy again": today["half_life_90"].fillna(0) + 1e-6 * popularity,
        "boosted trees": trees.predict_proba(today)[:, 1],
    }
    return {name: today.assign(score=score)["score"].reset_index() for name, score in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sales", type=Path)
    parser.add_argument("--seeds", default="0,1,2")
    args = parser.parse_args()
    orders = read_orders(args.sales)
    before = orders[orders["at"] < CUTOFF]
    wanted = orders[(orders["at"] >= CUTOFF) & orders["src"].isin(before["src"])][PAIR].drop_duplicates()

    recalls = []
    times = []
    for seed in args.seeds.split(","):
        with tempfile.TemporaryDirectory() as work:
            before.to_parquet(f"{work}/orders.parquet", index=False)
            flags = f"--src-type customer --dst-type item --time-column at --recommend {K} --seed {seed}".split()
            paths = ["--edges", f"{work}/orders.parquet", "--out", f"{work}/out", "--cache-dir", f"{work}/cache"]
            times.append(timed_command("run", *flags, *paths)[1])
            recalls.append(recall(pd.read_parquet(f"{work}/out/recommendations"), wanted))
    rows = [["sagepipe", f"{statistics.mean(recalls):.4f}", f"{statistics.median(times):.0f}"]]
    started = time.perf_counter()
    lists = peers(before)
    seconds = time.perf_counter() - started
    for name, of_peer in lists.items():
        rows.append([name, f"{recall(of_peer, wanted):.4f}", f"{seconds:.0f}" if name == "boosted trees" else ""])
    print(table(["", f"recall@{K}", "seconds"], rows))


if __name__ == "__main__":
    main()
