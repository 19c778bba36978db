"""A linear probe: logistic or ridge regression on fixed vectors, tuned on validation and scored on test."""

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.manifest import Encoding, Scores
from partitioning.io.machine import cores
from pipeline.nn.encoder import FeatureEncoder, Moments
from pipeline.tasks.labels import Classes
from pipeline.tasks.metrics import classification_scores, regression_scores

_STRENGTHS = (0.01, 0.1, 1.0)  # scikit-learn's C
_UNTUNED = 0.1
_LABELS_TUNED_ON = 4  # of a multi-label target, the most common
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Probe:
    """The labels and splits of some nodes. The vectors that it scores must come in the same order."""

    classes: Classes
    truth: np.ndarray
    split: np.ndarray
    class_factors: np.ndarray | None = None  # if the training nodes were thinned by class, which these undo

    @property
    def possible(self) -> bool:
        """Whether there are test nodes, and training nodes of at least two classes."""
        return bool((self.split == TEST).any()) and len(np.unique(self.truth[self.split == TRAIN], axis=0)) > 1

    def score_vectors(self, vectors: np.ndarray) -> Scores:
        """Fits the regression to a vector for each node, and returns its test scores."""
        train, val, test = self._scaled(vectors)
        known, checked = self.truth[self.split == TRAIN], self.truth[self.split == VAL]
        count = len(self.classes.names)
        if not self.classes.multilabel:
            fits = _in_parallel(lambda strength: _fit(train, known, strength), _STRENGTHS if len(val) else [_UNTUNED])
            best = (
                max(fits, key=lambda fit: self._validation_score(checked, fit.predict_proba(val)))
                if len(val)
                else fits[0]
            )
            probabilities = np.zeros((len(test), count))
            probabilities[:, best.classes_] = best.predict_proba(test)
            return self.score_probabilities(probabilities)
        common = np.argsort(known[:, :count].sum(0), kind="stable")[-_LABELS_TUNED_ON:]

        def loss(strength: float) -> float:
            return sum(
                log_loss(checked[:, c], _binary_probabilities(train, known[:, c], strength, val), labels=[0, 1])
                for c in common
            )

        strength = _STRENGTHS[np.argmin(_in_parallel(loss, _STRENGTHS))] if len(val) else _UNTUNED
        columns = _in_parallel(lambda c: _binary_probabilities(train, known[:, c], strength, test), range(count))
        return self.score_probabilities(np.stack(columns, 1))

    def score_probabilities(self, probabilities: np.ndarray) -> Scores:
        """Returns the test scores of a row of class probabilities for each test node."""
        classes, truth = self.classes, self.truth[self.split == TEST]
        if self.class_factors is not None:
            probabilities = probabilities * self.class_factors
            probabilities /= probabilities.sum(1, keepdims=True)
        confidence = probabilities[:, classes.positive or 0]
        return classification_scores(truth, classes.decide(probabilities), classes.positive, confidence)

    def score_guesses(self, seed: int) -> dict[str, Scores]:
        """Returns the test scores of giving each node the label of a random training node."""
        random, truth = np.random.default_rng(seed), self.truth[self.split == TEST]
        known = self.truth[self.split == TRAIN]
        chances = None if self.class_factors is None else self.class_factors[known] / self.class_factors[known].sum()
        guesses = random.choice(known, len(truth), p=chances)
        return {"random": classification_scores(truth, guesses, self.classes.positive, random.random(len(truth)))}

    def _scaled(self, vectors: np.ndarray) -> list[np.ndarray]:
        parts = [torch.from_numpy(vectors[self.split == split]) for split in (TRAIN, VAL, TEST)]
        moments = sum(map(Moments.of, parts[0].split(_ROWS_AT_ONCE)), Moments.of(parts[0][:0]))
        encoder = FeatureEncoder.from_moments(Encoding(), moments)
        return [encoder.standardize(part).numpy() for part in parts]

    def _validation_score(self, truth: np.ndarray, probabilities: np.ndarray) -> float:
        positive = self.classes.positive
        scores = classification_scores(truth, probabilities.argmax(1), positive, probabilities[:, positive or 0])
        return scores.get("average_precision") or scores["micro_f1"] or 0.0


class NumberProbe(Probe):
    """The same for labels that are numbers."""

    def score_vectors(self, vectors: np.ndarray) -> Scores:
        (train, val, test), (known, checked, truth) = (
            self._scaled(vectors),
            (self.truth[self.split == each] for each in (TRAIN, VAL, TEST)),
        )
        fits = _in_parallel(
            lambda strength: Ridge(1 / strength).fit(train, known), _STRENGTHS if len(val) else [_UNTUNED]
        )
        best = min(fits, key=lambda fit: np.abs(fit.predict(val) - checked).mean()) if len(val) else fits[0]
        return regression_scores(truth, best.predict(test))

    def score_guesses(self, seed: int) -> dict[str, Scores]:
        """Returns the test scores of always predicting the training labels' mean."""
        truth = self.truth[self.split == TEST]
        return {"mean": regression_scores(truth, np.full_like(truth, self.truth[self.split == TRAIN].mean()))}


def _in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Runs whole fits side by side. BLAS's own threads spin at every product, which is ruinous on a busy machine."""
    with warnings.catch_warnings(), threadpool_limits(1, "blas"), ThreadPoolExecutor(cores()) as pool:
        warnings.simplefilter("ignore", ConvergenceWarning)
        return list(pool.map(function, items))


def _fit(x: np.ndarray, y: np.ndarray, strength: float) -> LogisticRegression:
    with threadpool_limits(1, "openmp"):  # that limit is each thread's own
        return LogisticRegression(C=strength, max_iter=300).fit(x, y)


def _binary_probabilities(x: np.ndarray, flags: np.ndarray, strength: float, asked: np.ndarray) -> np.ndarray:
    """Fits one label of a multi-label target, and returns its probability for the rows `asked`."""
    if flags.min() == flags.max():
        return np.full(len(asked), float(flags[0]))
    probabilities: np.ndarray = _fit(x, flags, strength).predict_proba(asked)[:, 1]
    return probabilities
