"""GraphSAGE for graphs that live in Parquet.

Each function but `load_model`, `import_dgl` and `ray_serve_app` is the command of the same name: it takes the flags as
keyword arguments, and returns what `--json` prints. The packages `jobs`, `pipeline` and `partitioning` are private.
"""

import importlib
import os
import sys

# Our packages have common names, so the user's own `pipeline.py` may come first on the path.
_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path.insert(0, _HERE)
try:
    for _name in ("partitioning", "pipeline", "jobs"):
        _folders = getattr(importlib.import_module(_name), "__path__", ["/"])  # a plain module has none
        if not os.path.samefile(os.path.dirname(next(iter(_folders))), _HERE):
            raise ImportError(
                f"sagepipe needs the module name '{_name}', which is taken. Rename yours, or use the command."
            )
finally:
    sys.path.remove(_HERE)

from jobs.cli.main import main  # noqa: E402
from jobs.commands.dataset import dataset  # noqa: E402
from jobs.commands.demo import demo  # noqa: E402
from jobs.commands.doctor import doctor  # noqa: E402
from jobs.commands.embed import embed  # noqa: E402
from jobs.commands.evaluate import evaluate  # noqa: E402
from jobs.commands.explain import explain  # noqa: E402
from jobs.commands.info import info  # noqa: E402
from jobs.commands.load_model import load_model  # noqa: E402
from jobs.commands.partition import partition  # noqa: E402
from jobs.commands.plan import plan  # noqa: E402
from jobs.commands.recommend import recommend  # noqa: E402
from jobs.commands.run import run  # noqa: E402
from jobs.commands.schema import schema  # noqa: E402
from jobs.commands.similar import similar  # noqa: E402
from jobs.commands.submit import submit  # noqa: E402
from jobs.commands.targets import targets  # noqa: E402
from jobs.commands.train import train  # noqa: E402
from jobs.commands.tune import tune  # noqa: E402
from jobs.nightly.command import nightly  # noqa: E402
from jobs.serve.command import ray_serve_app, serve  # noqa: E402
from partitioning.io.errors import BusyError, HeldBackError, InputError, SagepipeError  # noqa: E402
from pipeline.sampling.dgl_import import import_dgl  # noqa: E402

__all__ = [
    "BusyError",
    "HeldBackError",
    "InputError",
    "SagepipeError",
    "dataset",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "explain",
    "import_dgl",
    "info",
    "load_model",
    "nightly",
    "partition",
    "plan",
    "ray_serve_app",
    "recommend",
    "run",
    "schema",
    "serve",
    "similar",
    "submit",
    "targets",
    "train",
    "tune",
]

if __name__ == "__main__":
    main()
