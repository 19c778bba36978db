"""python -m benchmarks.tuned MODULE ARGUMENT...

Runs a peer's module in a process that is tuned exactly as the `sagepipe` command tunes its own.
"""

import runpy
import sys

from jobs.cli.tuning import tuned_process

if __name__ == "__main__":
    del sys.argv[0]
    with tuned_process():
        runpy.run_module(sys.argv[0], run_name="__main__")
