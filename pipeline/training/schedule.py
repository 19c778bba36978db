"""The global batch size and the learning rate of a run, which may follow the number of its workers."""

import math
from dataclasses import dataclass

from partitioning.progress import log
from pipeline.settings import TrainSettings

WARMUP_STEPS = 20  # of a scaled rate


@dataclass(frozen=True)
class Schedule:
    batch_size: int  # over all workers
    learning_rate: float
    warmup_steps: int = 0  # over which the rate rises evenly to `learning_rate`


def plan_schedule(settings: TrainSettings, default_rate: float, workers: int, seeds: int) -> Schedule:
    """With --batch-size-per-worker, the batch grows with `workers`, and the rate with the square root of that growth.

    That is the rule for Adam, whose steps do not shrink as the gradient's noise does. A batch stops growing once it
    holds all `seeds`, and so does the rate.
    """
    rate, each = settings.learning_rate or default_rate, settings.batch_size_per_worker
    if not each:
        return Schedule(settings.batch_size, rate, settings.warmup_steps or 0)
    batch_size = min(each * workers, max(seeds, each))
    warmup = WARMUP_STEPS * (batch_size > each) if settings.warmup_steps is None else settings.warmup_steps
    schedule = Schedule(batch_size, rate * math.sqrt(batch_size / each), warmup)
    log.info("A batch is %d seeds, at a rate of %.3g after %d steps of warm-up.", *vars(schedule).values())
    return schedule
