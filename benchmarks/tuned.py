"""python -m benchmarks.tuned MODULE ARGUMENT...

Runs a peer's module in a process that is tuned as the `sagepipe` command tunes its own. But its idle threads
may spin, as they do by default, because that makes DGL faster on an idle machine.
"""

import os
import runpy
import sys

from jobs.cli.tuning import tuned_process

if __name__ == "__main__":
    del sys.argv[0]
    with tuned_process():
        os.environ.pop("OMP_WAIT_POLICY")
        runpy.run_module(sys.argv[0], run_name="__main__")
