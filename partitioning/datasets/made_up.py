"""The made-up tables of `sagepipe demo`. They are the same every time."""

import numpy as np
import pyarrow as pa

_PAGES = 4000
_LINKS = 24_000
_FEATURES = 32
_TOPICS = ["art", "food", "music", "science", "sport"]

_CUSTOMERS = 1500
_PRODUCTS = 240
_DAYS = 365
_FIRST_DAY = np.datetime64("2025-01-01T00:00:00")
_GOODS = {"garden": "spade", "kitchen": "pan", "office": "lamp", "sport": "ball", "toys": "puzzle", "travel": "bag"}
_COLOURS = ["black", "blue", "green", "red", "white"]
_CITIES = ["Lagos", "Lima", "Osaka", "Oslo"]

SHOP_SCHEMA = """\
tables:
  customers: {path: customers.parquet, key: customer, feature-columns: [city, age], static: true}
  products: {path: products.parquet, key: product, feature-columns: [category], static: true}
  orders:
    path: orders.parquet
    time-column: at
    references: {customer: customers, product: products}
    feature-columns: [quantity, price]
questions:
  churn: {entity: customers, events: orders, label: count(*) = 0, horizon: 30 days, active: 90 days}
  spend: {entity: customers, events: orders, label: sum(quantity * price), horizon: 30 days, active: 90 days}
"""


def linked_pages() -> dict[str, pa.Table]:
    """Returns nodes with a topic that their own features only hint at, and that most of their neighbours have too."""
    rng = np.random.default_rng(0)
    topic = np.arange(_PAGES) % len(_TOPICS)
    features = 0.25 * rng.standard_normal((len(_TOPICS), _FEATURES))[topic] + rng.standard_normal((_PAGES, _FEATURES))
    ids = np.array([f"page-{number}" for number in range(_PAGES)])
    src, dst = rng.integers(_PAGES, size=(2, _LINKS))
    dst = np.where(rng.random(_LINKS) < 0.7, dst - topic[dst] + topic[src], dst)
    nodes = {"id": ids, "features": list(features.astype(np.float32)), "label": np.array(_TOPICS)[topic]}
    return {"nodes.parquet": pa.table(nodes), "edges.parquet": pa.table({"src": ids[src], "dst": ids[dst]})}


def shop() -> dict[str, pa.Table]:
    """Returns a year of orders. Each customer has a favourite category and a pace, and many leave in time."""
    rng = np.random.default_rng(0)
    category = np.arange(_PRODUCTS) % len(_GOODS)
    list_price = rng.lognormal(2.7, 0.5, _PRODUCTS).round(2)
    product_ids = np.array([f"P{number}" for number in range(1, _PRODUCTS + 1)])
    goods = np.array(list(_GOODS.values()))[category]
    products = {
        "product": product_ids,
        "title": [f"{colour} {good}" for colour, good in zip(rng.choice(_COLOURS, _PRODUCTS), goods, strict=True)],
        "category": np.array(list(_GOODS))[category],
    }

    age = rng.integers(18, 80, _CUSTOMERS)
    customers = {"customer": np.arange(1, _CUSTOMERS + 1), "city": rng.choice(_CITIES, _CUSTOMERS), "age": age}
    favourite = rng.integers(len(_GOODS), size=_CUSTOMERS)
    comes = rng.uniform(-_DAYS, _DAYS, _CUSTOMERS).clip(min=0)
    leaves = (comes + rng.exponential(10 * age)).clip(max=_DAYS)  # the young leave sooner
    visits_a_day = rng.lognormal(-3.2, 0.7, _CUSTOMERS)
    visitor = np.repeat(np.arange(_CUSTOMERS), rng.poisson(visits_a_day * (leaves - comes)))
    seconds = (rng.uniform(comes[visitor], leaves[visitor]) * 86_400).astype("timedelta64[s]")

    visit = np.repeat(seconds.argsort(kind="stable"), rng.integers(1, 4, len(visitor)))
    buyer = visitor[visit]
    bought_category = np.where(
        rng.random(len(visit)) < 0.8, favourite[buyer], rng.integers(len(_GOODS), size=len(visit))
    )
    rank_in_category = (_PRODUCTS // len(_GOODS) * rng.random(len(visit)) ** 2).astype(int)
    product = rank_in_category * len(_GOODS) + bought_category
    orders = {
        "customer": buyer + 1,
        "product": product_ids[product],
        "at": (_FIRST_DAY + seconds[visit]).astype("datetime64[us]"),
        "quantity": rng.integers(1, 4, len(visit)),
        "price": list_price[product],
    }
    tables = {"customers": customers, "products": products, "orders": orders}
    return {f"{name}.parquet": pa.table(columns) for name, columns in tables.items()}
