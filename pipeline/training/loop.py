"""Epochs of steps, with validation, early stopping and checkpoints. Every worker runs it, and decides alike."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from partitioning.errors import SagepipeError
from partitioning.progress import log, track
from pipeline.hashing import key_of
from pipeline.settings import TrainSettings
from pipeline.training.checkpoint import Checkpoint
from pipeline.training.scores import Scores
from pipeline.training.step import Step

MAX_EPOCHS = 500
PATIENCE_STEPS = 100  # an epoch of a small graph is a few steps, too few to tell that learning has ended
EPOCHS_WITHOUT_VALIDATION = 10
_STEPS_BETWEEN_CHECKS = 100  # reading the loss makes the host wait for a GPU


@dataclass
class Position:
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the finished ones: loss, seconds, val
    step: int = 0  # within the next epoch
    seconds: float = 0.0  # spent on those steps
    best_epoch: int = 0  # counted from 1
    workers: int = 1  # at the run's start, which is what --batch-size-per-worker is multiplied by


class Loop:
    def __init__(
        self,
        step: Step,
        settings: TrainSettings,
        validate: Callable[[], Scores] | None,
        metric: str,
        save: Callable[[int, dict[str, torch.Tensor], dict[str, Any]], None],
        checkpoint_seconds: float,
    ) -> None:
        self._step, self._settings, self._validate, self._metric = step, settings, validate, metric
        self._save_checkpoint, self._checkpoint_seconds = save, checkpoint_seconds
        self._learner, self._group = step.learner, step.learner.group
        self._best, self._batch_size = self._learner.snapshot(), step.learner.schedule.batch_size
        self._saved_at = time.monotonic()
        self.steps_per_epoch = min(-(-len(step.objective.seeds) // self._batch_size), settings.max_steps or 2**62)
        self.position = Position(workers=self._group.size)

    def run(self, checkpoint: Checkpoint | None) -> None:
        """Trains to the end, from `checkpoint` if there is one, and leaves the best epoch's weights in the network."""
        if checkpoint:
            self._resume(checkpoint.tensors, checkpoint.position)
        while not self._finished():
            self._train_epoch()
            self._close_epoch()
            self._save()
        self._learner.load_snapshot(self._best)

    def _train_epoch(self) -> None:
        settings, position, seeds = self._settings, self.position, self._step.objective.seeds
        epoch, size = len(position.epochs), self._batch_size
        generator = torch.Generator().manual_seed(key_of(settings.seed, "order", epoch))
        order = seeds[torch.randperm(len(seeds), generator=generator)].to(self._learner.weights.device)
        steps = range(position.step, self.steps_per_epoch)
        started = time.perf_counter() - position.seconds
        for step in track(steps, f"epoch {epoch + 1}", self.steps_per_epoch, position.step):
            self._step(order[step * size : (step + 1) * size], key_of(settings.seed, "step", epoch, step))
            position.step = step + 1
            if position.step % _STEPS_BETWEEN_CHECKS == 0 or position.step == self.steps_per_epoch:
                self._check_finite()
            position.seconds = time.perf_counter() - started
            if position.step < self.steps_per_epoch and time.monotonic() - self._saved_at > self._checkpoint_seconds:
                self._save()

    def _close_epoch(self) -> None:
        position = self.position
        loss = float(self._learner.loss_sum) / self.steps_per_epoch
        self._learner.share_buffers()
        scores = self._validate() if self._validate else None
        position.epochs.append({"loss": loss, "seconds": position.seconds, "val": scores})
        position.step, position.seconds = 0, 0.0
        self._learner.loss_sum.zero_()
        if not position.best_epoch or not scores or self._rank(-1) > self._rank(position.best_epoch - 1):
            position.best_epoch = len(position.epochs)
            self._best = self._learner.snapshot()
        score = scores and scores[self._metric]
        shown = "" if score is None else f", val {self._metric} {score:.4f}"
        number, seconds = len(position.epochs), position.epochs[-1]["seconds"]
        metrics = {"epoch": number, "loss": loss, "seconds": seconds}
        metrics |= {f"val_{name}": value for name, value in (scores or {}).items() if value is not None}
        log.info("Epoch %d: loss %.4f%s (%.1f s)", number, loss, shown, seconds, extra={"metrics": metrics})

    def _rank(self, epoch: int) -> tuple[float, float]:
        """By the metric; where it ties or is undefined, by the validation loss."""
        scores = self.position.epochs[epoch]["val"]
        return scores[self._metric] or 0.0, -scores["loss"]

    def _finished(self) -> bool:
        done, best = len(self.position.epochs), self.position.best_epoch
        if self._settings.epochs:
            return done >= self._settings.epochs
        enough_steps = math.ceil(PATIENCE_STEPS / self.steps_per_epoch)
        if not self._validate:
            return done >= max(EPOCHS_WITHOUT_VALIDATION, enough_steps)
        # A better loss at the same score makes a better epoch, but is no reason to go on.
        reached = next((epoch + 1 for epoch in range(done) if self._progress(epoch) == self._progress(best - 1)), 0)
        return done >= MAX_EPOCHS or done - reached >= max(self._settings.patience, enough_steps)

    def _progress(self, epoch: int) -> float:
        scores = self.position.epochs[epoch]["val"]
        return float(-scores["loss"] if scores[self._metric] is None else scores[self._metric])

    def _check_finite(self) -> None:
        """The loss is summed over the workers, so all of them stop together."""
        if not (self._learner.loss_sum.isfinite() and self._learner.weights.isfinite().all()):
            raise SagepipeError(
                f"The loss is no longer finite, by step {self.position.step} of epoch {len(self.position.epochs) + 1}. "
                "Lower --learning-rate or --weight-decay, or look for extreme features or weights, and run again with "
                "--overwrite."
            )

    def _save(self) -> None:
        if self._group.rank == 0:
            steps = len(self.position.epochs) * self.steps_per_epoch + self.position.step
            self._save_checkpoint(steps, self._learner.state | {"best": self._best}, asdict(self.position))
        self._saved_at = time.monotonic()

    def _resume(self, tensors: dict[str, torch.Tensor], position: dict[str, Any]) -> None:
        self._learner.restore(tensors)
        self._best.copy_(tensors["best"])
        self.position = Position(**position)
        log.info("Resuming at epoch %d, step %d.", len(self.position.epochs) + 1, self.position.step + 1)
