"""Scores for classes and numbers, from 0 to 100."""

from collections.abc import Iterable, Sequence

import numpy as np

from bertforge.tasks.data.examples import Scores


def label_scores(right: int, wanted: int, found: int) -> Scores:
    return {
        "f1": 200 * right / max(wanted + found, 1),
        "precision": 100 * right / max(found, 1),
        "recall": 100 * right / max(wanted, 1),
    }


def _by_class(labels: Sequence[str], right: np.ndarray, wanted: np.ndarray, found: np.ndarray) -> Scores:
    counts = zip(labels, right.tolist(), wanted.tolist(), found.tolist(), strict=True)
    return {label: label_scores(*own) | {"examples": own[1]} for label, *own in counts}


def _macro_f1(right: np.ndarray, wanted: np.ndarray, found: np.ndarray) -> float:
    """The mean over the classes that occur or are predicted."""
    occurs = wanted + found > 0
    return float(np.mean(200 * right[occurs] / (wanted + found)[occurs])) if occurs.any() else 0.0


def class_scores(
    gold: np.ndarray, predicted: np.ndarray, second: np.ndarray, labels: Sequence[str], positive: int | None = None
) -> Scores:
    """`second` is the probability of class 1. `f1` is that of the `positive` class, or else the macro F1.

    All come from each class's counts: scikit-learn's Matthews correlation builds a matrix of classes by classes.
    """
    right, wanted, found = (
        np.bincount(one, minlength=len(labels)) for one in (gold[gold == predicted], gold, predicted)
    )
    classes, total = _by_class(labels, right, wanted, found), float(len(gold))
    shares, found_shares = wanted / total, found / total
    spread = np.sqrt((1 - shares @ shares) * (1 - found_shares @ found_shares))
    scores: Scores = {
        "accuracy": 100 * float(right.sum() / total),
        "f1": _macro_f1(right, wanted, found) if positive is None else classes[labels[positive]]["f1"],
        "matthews": 100 * float((right.sum() / total - shares @ found_shares) / spread) if spread else 0.0,
    }
    if len(labels) == 2 and wanted.all():
        from sklearn.metrics import roc_auc_score

        scores["auroc"] = 100 * float(roc_auc_score(gold, second))
    return scores | {"classes": classes}


def multilabel_scores(gold: Sequence[np.ndarray], predicted: Iterable[np.ndarray], labels: Sequence[str]) -> Scores:
    """From each example's label indexes, in order. `accuracy` is the share whose labels are all right."""
    right, wanted, found = np.zeros((3, len(labels)), np.int64)
    exact = 0
    for own, given in zip(gold, predicted, strict=True):
        right[np.intersect1d(own, given, assume_unique=True)] += 1
        wanted[own] += 1
        found[given] += 1
        exact += np.array_equal(own, given)
    return {
        "micro_f1": label_scores(int(right.sum()), int(wanted.sum()), int(found.sum()))["f1"],
        "macro_f1": _macro_f1(right, wanted, found),
        "accuracy": 100 * exact / len(gold),
        "classes": _by_class(labels, right, wanted, found),
        "constant_prediction": bool(np.isin(found, (0, len(gold))).all() > np.isin(wanted, (0, len(gold))).all()),
    }


def number_scores(gold: np.ndarray, predicted: np.ndarray) -> Scores:
    """The error, `rmse`, is in the numbers' own unit. A constant correlates with nothing."""
    from scipy import stats

    varies = np.ptp(gold) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": 100 * float(np.corrcoef(gold, predicted)[0, 1]) if varies else 0.0,
        "spearman": 100 * float(stats.spearmanr(gold, predicted).statistic) if varies else 0.0,
        "rmse": float(np.sqrt(np.mean((gold - predicted) ** 2))),
    }
