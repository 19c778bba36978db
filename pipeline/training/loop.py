"""The training loop: epochs of steps, with validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable

from partitioning.formats.checkpoint import LoopPosition
from partitioning.formats.manifest import Epoch, Scores
from partitioning.io import log, track
from partitioning.io.errors import UnfitSettingsError
from partitioning.io.events import emit
from pipeline.config.registry import LOWER_IS_BETTER
from pipeline.config.train_spec import TrainSpec
from pipeline.runtime import resize
from pipeline.sampling.batches import Batches
from pipeline.stores.worker import HOST
from pipeline.training.checkpoints import Checkpoint, Checkpoints, IdState
from pipeline.training.deadline import Deadline, in_words
from pipeline.training.events import EpochEnded
from pipeline.training.optimizer import steps_per_epoch
from pipeline.training.step import TrainStep

MAX_EPOCHS = 500
PATIENCE_STEPS = 100  # an epoch of a small graph is a few steps, too few to tell that learning has ended
EPOCHS_WITHOUT_VALIDATION = 10
# Pretrained id vectors leave little to learn. So validation comes more often, and a small gain is no reason to go on.
_SHORT_EPOCH_STEPS = 32
_SHORT_EPOCHS_PER_PASS = 16
_MIN_GAIN_AFTER_PRETRAINING = 0.02  # as a share of the score
_STEPS_BETWEEN_CHECKS = 100  # reading the loss makes the host wait for a GPU


class TrainingLoop:
    """Runs on every worker. All see the same losses and scores, so all decide alike when to stop.

    Args:
        step: Trains on one batch: forward, backward and the optimizer's update.
        spec: The run's settings.
        validate: Scores the model on the validation split, if there is one.
        checkpoints: Where the loop saves itself, after each epoch and every so many seconds.
        position: The epochs and steps that are done. The loop updates it in place.
    """

    def __init__(
        self,
        step: TrainStep,
        spec: TrainSpec,
        validate: Callable[[], Scores] | None,
        checkpoints: Checkpoints,
        position: LoopPosition,
    ) -> None:
        self._step = step
        self._settings = spec.settings
        self._validate = validate
        self._metric = step.task.metric
        self._optimizer = step.optimizer
        self._group = step.optimizer.group
        self._batch_size = step.optimizer.schedule.batch_size

        self._checkpoints = checkpoints
        self._checkpoint_seconds = spec.checkpoint_seconds
        self._saved_at = time.monotonic()

        self._id_tables = self._optimizer.model.id_tables
        self._best_weights = self._optimizer.snapshot()
        self._best_ids = {name: table.vectors.to(HOST, copy=True) for name, table in self._id_tables.items()}

        num_seeds = self._group.total(len(step.task.seeds))
        self.steps_per_epoch = steps_per_epoch(self._settings, num_seeds, self._batch_size)
        self._min_gain = 0.0
        self._patience_steps = PATIENCE_STEPS
        if position.pretrained and not (self._settings.epochs or self._optimizer.schedule.decay_steps):
            self._min_gain = _MIN_GAIN_AFTER_PRETRAINING
            self._patience_steps = 2 * _SHORT_EPOCH_STEPS
            if not self._settings.max_steps:
                short_epoch = max(_SHORT_EPOCH_STEPS, self.steps_per_epoch // _SHORT_EPOCHS_PER_PASS)
                self.steps_per_epoch = min(self.steps_per_epoch, short_epoch)
        self.position = position
        self._deadline = Deadline(spec.ends_at, self._group)
        self.out_of_time = False  # whether --minutes have ended training before it was finished

    def run(self, checkpoint: Checkpoint | None) -> None:
        """Trains to the end, from `checkpoint` if there is one, and leaves the best epoch's weights in the model."""
        if checkpoint:
            self._resume(checkpoint)
            self.out_of_time = not self._finished() and self._deadline.has_passed()
        while not self._finished() and not self.out_of_time:
            self._train_epoch()
            if self.position.step == self.steps_per_epoch:
                self._end_epoch()
                self._save()
                self.out_of_time = not self._finished() and self._deadline.has_passed()
        if self.position.step:  # --minutes cut an epoch short, and its weights may yet be the best
            self._check_finite()
            self._end_epoch()
        self._optimizer.load_snapshot(self._best_weights)
        for name, table in self._id_tables.items():
            table.vectors.copy_(self._best_ids[name])

    def _train_epoch(self) -> None:
        """Takes the remaining steps of the current epoch, or as many as --minutes allow."""
        position = self.position
        epoch = len(position.epochs)
        started = time.perf_counter() - position.seconds
        random_key = (self._settings.seed, "step", epoch)
        batches = Batches(self._step.loader.store, self._step.task.seeds, self._batch_size, random_key, shuffle=True)
        steps = self._step.run_steps(batches, range(position.step, self.steps_per_epoch))  # iterating it trains
        for _ in track(steps, f"epoch {epoch + 1}", self.steps_per_epoch, position.step, self._time_left):
            position.step += 1
            if position.step % _STEPS_BETWEEN_CHECKS == 0 or position.step == self.steps_per_epoch:
                self._check_finite()
            position.seconds = time.perf_counter() - started
            if position.step == self.steps_per_epoch:
                return
            if self._deadline.has_passed_after_step():
                self.out_of_time = True
                self._save()
                return
            if self._checkpoint_is_due():
                self._save()

    def _checkpoint_is_due(self) -> bool:
        is_due = resize.wanted.is_set() or time.monotonic() - self._saved_at > self._checkpoint_seconds
        if self._id_tables:  # every worker saves its own, so all must agree
            return bool(self._group.total(is_due))
        return is_due

    def _end_epoch(self) -> None:
        """Validates, keeps the weights if they are the best so far, and logs the epoch."""
        position = self.position
        loss = float(self._optimizer.loss_sum) / position.step
        self._optimizer.broadcast_buffers()
        started = time.perf_counter()
        with self._optimizer.weights_to_keep():
            scores = self._validate() if self._validate else None
            weights = self._optimizer.snapshot()
        self._deadline.reserved_seconds = time.perf_counter() - started
        position.epochs.append(Epoch(loss, position.seconds, scores))
        position.step = 0
        position.seconds = 0.0
        self._optimizer.loss_sum.zero_()
        number = len(position.epochs)
        if not position.best_epoch or not scores or self._sort_key(number) > self._sort_key(position.best_epoch):
            position.best_epoch = number
            self._best_weights = weights
            for name, table in self._id_tables.items():
                self._best_ids[name].copy_(table.vectors)
        self.log_epoch(number)

    def log_epoch(self, number: int) -> None:
        """Logs a finished epoch, counted from 1, and emits it as an event."""
        epoch = self.position.epochs[number - 1]
        results = f"loss {epoch.loss:.4f}"
        if self._score(number) is not None:
            results += f", val {self._metric} {self._score(number):.4f}"
        log.info("Epoch %d: %s (%.1f s%s)", number, results, epoch.seconds, self._time_left())
        emit(EpochEnded(number, number * self.steps_per_epoch, epoch, self._metric, self._merit(number)))

    def _score(self, number: int, metric: str | None = None) -> float | None:
        """Returns an epoch's validation score, by default the one that picks the best, or None if it is undefined."""
        scores = self.position.epochs[number - 1].val or {}
        return scores.get(metric or self._metric)

    def _merit(self, number: int) -> float | None:
        """Returns an epoch's score, with the sign that makes higher better."""
        score = self._score(number)
        if score is not None and self._metric in LOWER_IS_BETTER:
            return -score
        return score

    def _sort_key(self, number: int) -> tuple[float, float]:
        """Returns what epochs are compared by: the metric, and where that ties or is undefined, the validation loss."""
        merit = self._merit(number)
        loss = self._score(number, "loss") or 0.0
        return -math.inf if merit is None else merit, -loss

    def _watched(self, number: int) -> float | None:
        """Returns what early stopping watches: the metric, or the validation loss if the metric is undefined."""
        score = self._score(number)
        return self._score(number, "loss") if score is None else score

    def _is_as_good(self, number: int, best: int) -> bool:
        score = self._watched(number)
        best_score = self._watched(best)
        if score is None or best_score is None:
            return score == best_score
        return abs(best_score - score) <= self._min_gain * abs(best_score)

    def _finished(self) -> bool:
        return len(self.position.epochs) >= self._last_epoch()

    def _last_epoch(self) -> int:
        """Returns --epochs, or without that flag, the epoch after which training stops unless the score improves."""
        if self._settings.epochs:
            return self._settings.epochs
        decay_steps = self._optimizer.schedule.decay_steps
        if decay_steps:  # the best epochs of such a schedule are its last
            return math.ceil(decay_steps / self.steps_per_epoch)
        enough_steps = math.ceil(self._patience_steps / self.steps_per_epoch)
        if not self._validate:
            return max(EPOCHS_WITHOUT_VALIDATION, enough_steps)
        # A better loss at the same score makes a better epoch, but is no reason to go on.
        best = self.position.best_epoch
        as_good = (number for number in range(1, best + 1) if self._is_as_good(number, best))
        first_as_good = next(as_good, 1)
        return min(first_as_good + max(self._settings.patience, enough_steps), MAX_EPOCHS)

    def _time_left(self) -> str:
        """Estimates the rest of training, as the end of a sentence. It is empty if there is little to say."""
        position = self.position
        if position.epochs:
            step_seconds = position.epochs[-1].seconds / self.steps_per_epoch
        else:
            step_seconds = position.seconds / max(position.step, 1)
        epoch_seconds = step_seconds * self.steps_per_epoch + self._deadline.reserved_seconds
        seconds = (self._last_epoch() - len(position.epochs)) * epoch_seconds - position.step * step_seconds
        has_fixed_length = self._settings.epochs or self._optimizer.schedule.decay_steps or not self._validate
        may_take_longer = not has_fixed_length and seconds < self._deadline.seconds_left()
        seconds = min(seconds, self._deadline.seconds_left())
        if seconds < 1 or self.out_of_time:
            return ""
        return f", {'at least' if may_take_longer else 'about'} {in_words(seconds)} left"

    def _check_finite(self) -> None:
        """Stops a run that has diverged. The loss is summed over the workers, so all of them stop together."""
        if not (self._optimizer.loss_sum.isfinite() and self._optimizer.weights.isfinite().all()):
            raise UnfitSettingsError(
                f"The loss is no longer finite, by step {self.position.step} of epoch {len(self.position.epochs) + 1}. "
                "Lower --learning-rate or --weight-decay, or look for extreme features or weights, and run again with "
                "--overwrite."
            )

    def _id_state(self) -> IdState:
        return {
            name: {"vectors": table.vectors, "squares": table.squares, "best": self._best_ids[name]}
            for name, table in self._id_tables.items()
        }

    def _save(self) -> None:
        steps = len(self.position.epochs) * self.steps_per_epoch + self.position.step
        tensors = self._optimizer.state_dict() | {"best": self._best_weights}
        self._checkpoints.save(self._optimizer.model.encoders, steps, tensors, self._id_state(), self.position)
        if self._group.rank == 0 and resize.wanted.is_set():
            resize.stop_here()  # the other workers wait for it in their next collective
        self._saved_at = time.monotonic()

    def _resume(self, checkpoint: Checkpoint) -> None:
        self._optimizer.load_state_dict(checkpoint.tensors)
        self._best_weights.copy_(checkpoint.tensors["best"])
        self._checkpoints.load_ids(checkpoint, self._id_state())
        log.info("Resuming at epoch %d, step %d.", len(self.position.epochs) + 1, self.position.step + 1)
