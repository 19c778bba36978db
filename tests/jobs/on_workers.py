"""Functions that Ray's workers can import."""

import os
import time

import torch


def wait_for_a_slow_one():
    """Returns how long the others would have waited."""
    time.sleep(2 * torch.distributed.get_rank())
    torch.distributed.barrier()
    return torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout


def die():
    os._exit(1)
