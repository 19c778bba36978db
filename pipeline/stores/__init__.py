"""The graph as a worker holds it: adjacency lists and features, cached on local disk, behind a `Store`.

`store` has the interface, and `replicated` and `partitioned` implement it. `opening` fills one for a `Worker`, with the
part of the graph that a `View` shows.
"""

from pipeline.stores.adjacency import Adjacency, total_degrees
from pipeline.stores.book import PartitionBook
from pipeline.stores.cache import Cache
from pipeline.stores.cached_edges import load_adjacency
from pipeline.stores.features import FeatureTable
from pipeline.stores.mapped_arrays import as_tensor, release
from pipeline.stores.opening import open_store
from pipeline.stores.seeds import Seeds
from pipeline.stores.store import Sampler, Store
from pipeline.stores.view import WHOLE_GRAPH, View
from pipeline.stores.worker import HOST, Worker
