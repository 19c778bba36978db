"""What every test worker would import. The fork server of tests/worker_group.py imports it once for all of them."""

import contextlib
import gc

import numba

import pipeline.kernels.cpu
import pipeline.sampling.dgl_import
import tests.pipeline.helpers  # noqa: F401

with contextlib.suppress(ImportError, OSError):
    pipeline.sampling.dgl_import.import_dgl()
numba.njit(lambda: 0)()  # numba loads its compiler at the first call
gc.freeze()  # so that no worker's collector walks, and so copies, these objects
