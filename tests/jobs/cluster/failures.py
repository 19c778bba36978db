"""Functions that Ray's workers can import, and that go wrong in some way."""

import os
from pathlib import Path

from partitioning.formats.manifest import Epoch
from partitioning.io import InputError
from partitioning.io.events import emit
from partitioning.io.progress import Progress
from pipeline.training.events import EpochEnded


def after_an_event(function):
    import torch

    emit(Progress("connect", torch.distributed.get_rank(), 2))
    torch.distributed.barrier()
    function()


def scoring(*scores):
    """Stands in for training: it has an epoch of 60 steps for each score."""
    for number, score in enumerate(scores, 1):
        emit(EpochEnded(number, 60 * number, Epoch(0.5, 1.0, {"r2": score}), "r2", score))


def refusing():
    raise InputError("There are no labels.")


def dying_once(marker, *scores):
    """Ends its process after the first epoch, unless the file `marker` shows that it has done so before."""
    if not Path(marker).exists():
        scoring(scores[0])
        Path(marker).touch()
        os._exit(1)
    scoring(*scores)
