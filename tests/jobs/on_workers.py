"""Functions that Ray's workers can import."""

import os
import time

import torch

from partitioning.io.progress import log


def fail_as_nccl_does():
    """The second worker warns and then fails, while the first waits for it."""
    if torch.distributed.get_rank():
        log.warning("The link is slow.")
        raise torch.distributed.DistBackendError(
            "NCCL error: unhandled system error\nLast error:\nNo space in /dev/shm"
        )
    torch.distributed.barrier()


def abort_as_nccls_watchdog_does():
    if torch.distributed.get_rank():
        os.write(2, b"[Rank 1] NCCL watchdog caught a collective that failed: ncclRemoteError\n")
        os.abort()
    torch.distributed.barrier()


def be_slow_and_then_hang():
    """For six seconds the second worker works in silence on one line, while the first waits. Then it stops."""
    if torch.distributed.get_rank():
        for _ in range(12):
            (lambda: time.sleep(0.5))()
        log.warning("The slow part is over.")
        time.sleep(10**6)
    torch.distributed.barrier()


def count_gpus():
    return torch.cuda.device_count()
