"""The one place that imports DGL, which is close to unmaintained and needs help on a current torch."""

import functools
import importlib.metadata
import os
import sys
import types
import warnings
from typing import Any


@functools.cache
def import_dgl() -> Any:
    """Imports and returns the `dgl` module. Raises ImportError or OSError where it is missing or cannot load."""
    if "dgl" not in sys.modules:
        os.environ.setdefault("DGLBACKEND", "pytorch")
        # GraphBolt, which we do not use, loads only beside the torch that it was built for. From 2.3 on, DGL pins that.
        if importlib.metadata.version("dgl") < "2.3":
            sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import dgl
    return dgl


def number_threads_in_order(dgl: Any) -> None:
    """Makes DGL's samples depend on the seed and the number of threads alone.

    A thread's random stream is picked by a number that DGL gives it on first use. Threads that start together would
    race for those, and a busy machine would then sample otherwise than an idle one.
    """
    for threads in range(1, dgl.utils.get_num_threads() + 1):
        dgl.utils.set_num_threads(threads)
        dgl.seed(0)
