"""Scores for classes and numbers, from 0 to 100."""

import warnings
from collections.abc import Sequence

import numpy as np

from bertforge.tasks.data.examples import Scores


def class_scores(gold: np.ndarray, chances: np.ndarray, labels: Sequence[str], positive: int | None = None) -> Scores:
    """`f1` is that of the `positive` class, or else the mean over the classes that occur or are predicted."""
    from sklearn import metrics

    predicted = chances.argmax(1)
    with warnings.catch_warnings(action="ignore"):  # of classes that are absent, which `classes` shows
        by_class = metrics.precision_recall_fscore_support(gold, predicted, labels=range(len(labels)), zero_division=0)
        scores: Scores = {
            "accuracy": 100 * float(np.mean(gold == predicted)),
            "f1": 100 * float(by_class[2][np.union1d(gold, predicted) if positive is None else positive].mean()),
            "matthews": 100 * float(metrics.matthews_corrcoef(gold, predicted)),
        }
    if len(labels) == 2 == len(set(gold.tolist())):
        scores["auroc"] = 100 * float(metrics.roc_auc_score(gold, chances[:, 1]))
    scores["classes"] = {
        label: {"precision": 100 * precision, "recall": 100 * recall, "f1": 100 * f1, "examples": int(count)}
        for label, precision, recall, f1, count in zip(labels, *(part.tolist() for part in by_class), strict=True)
    }
    return scores


def number_scores(gold: np.ndarray, predicted: np.ndarray) -> Scores:
    """The error, `rmse`, is in the numbers' own unit. A constant correlates with nothing."""
    from scipy import stats

    varies = np.ptp(gold) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": 100 * float(np.corrcoef(gold, predicted)[0, 1]) if varies else 0.0,
        "spearman": 100 * float(stats.spearmanr(gold, predicted).statistic) if varies else 0.0,
        "rmse": float(np.sqrt(np.mean((gold - predicted) ** 2))),
    }
