"""A linear probe: logistic or ridge regression on fixed vectors, tuned on validation and scored on test."""

import abc
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits
from torch import Tensor

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.manifest import Scores
from partitioning.io.machine import cores
from pipeline.encoders.scaler import Moments, Scaler
from pipeline.heads.labels import Classes
from pipeline.heads.metrics import classification_scores, regression_scores
from pipeline.reports.thinning import thin, unthinned
from pipeline.tasks.labels import Labels
from pipeline.tasks.subsets import take_evenly

_STRENGTHS = (0.01, 0.1, 1.0)  # scikit-learn's C
_UNTUNED = 0.1
_WORD_SCALE = 4.0  # a row of TF-IDF has unit length, which those strengths would hold back too much
_LABELS_TUNED_ON = 4  # of a multi-label target, the most common
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Probe(abc.ABC):
    """The labels and splits of some nodes. The vectors that it scores must come in the same order."""

    truth: np.ndarray
    split: np.ndarray

    @property
    def possible(self) -> bool:
        """Whether there are test nodes, and training nodes with at least two different labels."""
        return bool((self.split == TEST).any()) and len(np.unique(self._truth_of(TRAIN), axis=0)) > 1

    @abc.abstractmethod
    def score_vectors(self, vectors: np.ndarray, words: csr_array | None = None) -> Scores:
        """Fits the regression to a vector for each node and any TF-IDF of its `words`, and returns its test scores."""

    @abc.abstractmethod
    def score_guesses(self, seed: int) -> dict[str, Scores]:
        """Returns, under its name, the test scores of a baseline that knows nothing of a node."""

    def _truth_of(self, split: int) -> np.ndarray:
        truth: np.ndarray = self.truth[self.split == split]
        return truth

    @property
    def _strengths(self) -> list[float]:
        return list(_STRENGTHS) if (self.split == VAL).any() else [_UNTUNED]

    def _scaled(self, vectors: np.ndarray, words: csr_array | None) -> list[Any]:
        """Returns the vectors of train, val and test, standardised by those of train, and then their words."""
        parts = [torch.from_numpy(vectors[self.split == split]) for split in (TRAIN, VAL, TEST)]
        moments = sum(map(Moments.of, parts[0].split(_ROWS_AT_ONCE)), Moments.of(parts[0][:0]))
        scaler = Scaler.from_moments(moments)
        scaled = [scaler.standardize(part).numpy() for part in parts]
        if words is None or not words.shape[1]:
            return scaled
        word_parts = [_WORD_SCALE * words[self.split == split] for split in (TRAIN, VAL, TEST)]
        return [hstack([csr_array(part), more], format="csr") for part, more in zip(scaled, word_parts, strict=True)]


class NumberProbe(Probe):
    """Ridge regression, tuned for the mean absolute error."""

    def score_vectors(self, vectors: np.ndarray, words: csr_array | None = None) -> Scores:
        x_train, x_val, x_test = self._scaled(vectors, words)
        y_train = self._truth_of(TRAIN)
        y_val = self._truth_of(VAL)
        fits = _in_parallel(lambda strength: Ridge(1 / strength).fit(x_train, y_train), self._strengths)
        best = fits[0]
        if len(fits) > 1:
            best = min(fits, key=lambda fit: np.abs(fit.predict(x_val) - y_val).mean())
        return regression_scores(self._truth_of(TEST), best.predict(x_test))

    def score_guesses(self, seed: int) -> dict[str, Scores]:
        """It always predicts the training labels' mean."""
        truth = self._truth_of(TEST)
        return {"mean": regression_scores(truth, np.full_like(truth, self._truth_of(TRAIN).mean()))}


@dataclass(frozen=True)
class ClassProbe(Probe):
    """Logistic regression: one over all classes, or for multi-label one for each."""

    classes: Classes
    class_factors: np.ndarray | None = None  # if the training nodes were thinned by class, which these undo

    def score_vectors(self, vectors: np.ndarray, words: csr_array | None = None) -> Scores:
        fit_and_predict = self._each_label if self.classes.multilabel else self._one_class
        probabilities = fit_and_predict(*self._scaled(vectors, words))
        return self.classes.scores(unthinned(probabilities, self.class_factors), self._truth_of(TEST))

    def score_guesses(self, seed: int) -> dict[str, Scores]:
        """It gives each node the label of a random training node."""
        random = np.random.default_rng(seed)
        truth = self._truth_of(TEST)
        y_train = self._truth_of(TRAIN)
        chances = None
        if self.class_factors is not None:
            chances = self.class_factors[y_train] / self.class_factors[y_train].sum()
        guesses = random.choice(y_train, len(truth), p=chances)
        return {"random": classification_scores(truth, guesses, self.classes.positive, random.random(len(truth)))}

    def _one_class(self, x_train: np.ndarray, x_val: np.ndarray, x_test: np.ndarray) -> np.ndarray:
        """Returns the test nodes' probabilities, from the fit that does best on validation."""
        y_train = self._truth_of(TRAIN)
        fits = _in_parallel(lambda strength: _fit(x_train, y_train, strength), self._strengths)
        best = fits[0]
        if len(fits) > 1:
            best = max(fits, key=lambda fit: self._validation_score(fit.predict_proba(x_val)))
        probabilities = np.zeros((x_test.shape[0], len(self.classes.names)))
        probabilities[:, best.classes_] = best.predict_proba(x_test)
        return probabilities

    def _validation_score(self, probabilities: np.ndarray) -> float:
        positive = self.classes.positive
        confidence = probabilities[:, positive or 0]
        scores = classification_scores(self._truth_of(VAL), probabilities.argmax(1), positive, confidence)
        return scores.get("average_precision") or scores["micro_f1"] or 0.0

    def _each_label(self, x_train: np.ndarray, x_val: np.ndarray, x_test: np.ndarray) -> np.ndarray:
        """Returns the test nodes' probabilities, at the strength that does best on the most common labels."""
        y_train = self._truth_of(TRAIN)
        y_val = self._truth_of(VAL)
        num_classes = len(self.classes.names)
        most_common = np.argsort(y_train[:, :num_classes].sum(0), kind="stable")[-_LABELS_TUNED_ON:]

        def validation_loss(strength: float) -> float:
            total = 0.0
            for label in most_common:
                probabilities = _binary_probabilities(x_train, y_train[:, label], strength, x_val)
                total += log_loss(y_val[:, label], probabilities, labels=[0, 1])
            return total

        best = _STRENGTHS[np.argmin(_in_parallel(validation_loss, _STRENGTHS))] if len(y_val) else _UNTUNED
        columns = _in_parallel(
            lambda label: _binary_probabilities(x_train, y_train[:, label], best, x_test), range(num_classes)
        )
        return np.stack(columns, 1)


def probe_of(labels: Labels, most: int, most_tested: int | None = None) -> tuple[Tensor, Probe]:
    """Takes up to `most` labelled nodes of each split. Returns the worker's own, sorted, and a probe of all of them.

    The test nodes keep their classes' shares, so for a rare class they may need a higher limit, `most_tested`.
    """
    group = labels.group
    picks = [take_evenly(labels.of_split(TEST), most_tested or most, group)]
    class_factors = {}
    for split in (TRAIN, VAL):
        numbers = labels.of_split(split)
        places, class_factors[split] = thin(labels.values_of(numbers), labels.kind, most, group)
        picks.append(numbers[places])
    chosen = torch.cat(picks).sort().values
    nodes = labels.seeds(chosen).nodes
    truth = group.all_gather(labels.values_of(chosen)).numpy()
    splits = group.all_gather(labels.split[chosen - labels.first]).numpy()
    if isinstance(labels.kind, Classes):
        return nodes, ClassProbe(truth, splits, labels.kind, class_factors[TRAIN])
    return nodes, NumberProbe(truth, splits)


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
        return np.full(asked.shape[0], float(flags[0]))
    probabilities: np.ndarray = _fit(x, flags, strength).predict_proba(asked)[:, 1]
    return probabilities
