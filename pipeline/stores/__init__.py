"""The graph as a worker holds it: adjacency lists and features, cached on local disk, behind a `Store`."""

from pipeline.stores.adjacency import Adjacency, load_adjacency, total_degrees
from pipeline.stores.book import PartitionBook
from pipeline.stores.cache import Cache, as_tensor, release
from pipeline.stores.features import FeatureTable
from pipeline.stores.seeds import Seeds
from pipeline.stores.store import Sampler, Store, open_store
from pipeline.stores.view import WHOLE_GRAPH, View
from pipeline.stores.worker import HOST, Worker
