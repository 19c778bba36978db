"""Logistic regression from fixed vectors to labels: fitted on training nodes, tuned on validation, scored on test."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from partitioning.graph import TEST, TRAIN, VAL
from pipeline.stores.encoding import Encoding
from pipeline.stores.features import Moments, Scaler
from pipeline.training.labels import Classes
from pipeline.training.scores import Scores, classification_scores

_STRENGTHS = (0.01, 0.1, 1.0)  # scikit-learn's C
_UNTUNED = 0.1
_LABELS_TUNED_ON = 4  # of a multi-label target, the most common
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Probe:
    """The labels of some nodes. Vectors and predictions come in the same order."""

    classes: Classes
    truth: np.ndarray
    split: np.ndarray

    @property
    def possible(self) -> bool:
        return bool((self.split == TEST).any()) and len(np.unique(self.truth[self.split == TRAIN], axis=0)) > 1

    def score_vectors(self, vectors: np.ndarray) -> Scores:
        train, val, test = self._scaled(vectors)
        known, checked = self.truth[self.split == TRAIN], self.truth[self.split == VAL]
        count = len(self.classes.names)
        if not self.classes.multilabel:
            fits = [_fit(train, known, strength) for strength in (_STRENGTHS if len(val) else [_UNTUNED])]
            best = max(fits, key=lambda fit: self._merit(checked, fit.predict_proba(val))) if len(val) else fits[0]
            probabilities = np.zeros((len(test), count))
            probabilities[:, best.classes_] = best.predict_proba(test)
            return self.score_probabilities(probabilities)
        common = np.argsort(known[:, :count].sum(0), kind="stable")[-_LABELS_TUNED_ON:]

        def loss(strength: float) -> float:
            return sum(
                log_loss(checked[:, c], _chance(train, known[:, c], strength, val), labels=[0, 1]) for c in common
            )

        strength = min(_STRENGTHS, key=loss) if len(val) else _UNTUNED
        return self.score_probabilities(
            np.stack([_chance(train, known[:, c], strength, test) for c in range(count)], 1)
        )

    def score_probabilities(self, probabilities: np.ndarray) -> Scores:
        """From a row for each test node."""
        classes, truth = self.classes, self.truth[self.split == TEST]
        confidence = probabilities[:, classes.positive or 0]
        return classification_scores(truth, classes.decide(probabilities), classes.positive, confidence)

    def score_random(self, seed: int) -> Scores:
        """Each test node gets the label of a random training node."""
        random, truth = np.random.default_rng(seed), self.truth[self.split == TEST]
        guesses = random.choice(self.truth[self.split == TRAIN], len(truth))
        return classification_scores(truth, guesses, self.classes.positive, random.random(len(truth)))

    def _scaled(self, vectors: np.ndarray) -> list[np.ndarray]:
        parts = [torch.from_numpy(vectors[self.split == split]) for split in (TRAIN, VAL, TEST)]
        scaler = Scaler.of(Encoding(), sum(map(Moments.of, parts[0].split(_ROWS_AT_ONCE)), Moments.of(parts[0][:0])))
        return [scaler(part).numpy() for part in parts]

    def _merit(self, truth: np.ndarray, probabilities: np.ndarray) -> float:
        positive = self.classes.positive
        scores = classification_scores(truth, probabilities.argmax(1), positive, probabilities[:, positive or 0])
        return scores.get("average_precision") or scores["micro_f1"] or 0.0


def _fit(x: np.ndarray, y: np.ndarray, strength: float) -> LogisticRegression:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return LogisticRegression(C=strength, max_iter=300).fit(x, y)


def _chance(x: np.ndarray, flags: np.ndarray, strength: float, asked: np.ndarray) -> np.ndarray:
    if flags.min() == flags.max():
        return np.full(len(asked), float(flags[0]))
    chance: np.ndarray = _fit(x, flags, strength).predict_proba(asked)[:, 1]
    return chance
