"""Made-up payments with a weekly rhythm and growth, and the faults that one day of an export can have."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2025-01-06")  # a Monday
READ = {"src_type": "account", "dst_type": "shop", "time_column": "at", "edge_feature_columns": "amount,channel"}


def day(number):
    return START + pd.Timedelta(days=number)


def payments(days=90, rows_a_day=250, weekdays=(1, 1, 1, 1, 1.3, 0, 0.4), growth=1.01, seed=0):
    """By default there are none on Saturdays, and on Sundays few and large ones."""
    random = np.random.default_rng(seed)
    counts = random.poisson([rows_a_day * weekdays[number % 7] * growth**number for number in range(days)])
    numbers = np.repeat(range(days), counts)
    rows = len(numbers)
    return pd.DataFrame(
        {
            "src": random.integers(300, size=rows),
            "dst": random.integers(40, size=rows),
            "at": START + pd.to_timedelta(86_400 * numbers + random.integers(86_400, size=rows), "s"),
            "amount": (random.lognormal(3, 1, rows) * np.where(numbers % 7 == 6, 2, 1)).round(2),
            "channel": random.choice(["card", "web", "phone"], rows, p=[0.6, 0.25, 0.15]),
        }
    )


def on_day(table, number):
    return table["at"].between(day(number), day(number + 1), inclusive="left")


def changed(column, change):
    return lambda table, rows: table.assign(**{column: table[column].where(~rows, change(table[column]))})


FAULTS = {  # each with words of the message
    "doubled": (changed("amount", lambda amount: 2 * amount), "'amount'"),
    "halved": (changed("amount", lambda amount: amount / 2), "'amount'"),
    "negated": (changed("amount", lambda amount: -amount), "'amount'"),
    "zero": (changed("amount", lambda _: 0), "'amount'"),
    "a default": (changed("amount", lambda _: 20), "'amount' is 20 in 100%"),
    "null": (changed("amount", lambda _: np.nan), "'amount' is missing in 100%"),
    "partly null": (changed("amount", lambda amount: amount.where(amount.index % 4 > 0)), "'amount' is missing in 2"),
    "no category": (changed("channel", lambda _: None), "'channel' is missing"),
    "other categories": (changed("channel", lambda channel: channel.str.upper()), "'channel' has a category that no"),
    "a category is lost": (lambda table, rows: table[~rows | (table["channel"] != "phone")], "'channel' has one of"),
    "rows twice": (lambda table, rows: pd.concat([table, table[rows]]), "another row is repeated in 50%"),
    "half the rows": (lambda table, rows: table[~rows | (table.index % 2 == 0)], "rows, where about"),
    "absent": (lambda table, rows: table[~rows], "looks stale"),
}
