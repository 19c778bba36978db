"""The graph as a worker holds it: adjacency lists and features, cached on local disk, behind a `Store`."""

from pipeline.stores.adjacency import Adjacency, View, load_adjacency
from pipeline.stores.cache import Cache, as_tensor, release
from pipeline.stores.store import FeatureTable, Sampler, Seeds, Store, open_store
from pipeline.stores.worker import HOST, PartitionBook, Worker
