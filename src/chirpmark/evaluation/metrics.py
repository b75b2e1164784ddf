"""Classification and open-set metrics. A class index of -1 denotes an unknown device.

The closed-set metrics use NumPy: importing scikit-learn takes a quarter of a closed-form run.
"""

from collections.abc import Sequence

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label


def encode_labels(labels: Array, devices: Sequence[str]) -> Array:
    """Return each label's index in `devices`, or -1 for an unknown device."""
    indices = {device: index for index, device in enumerate(devices)}
    return np.array([indices.get(label, -1) for label in labels.tolist()], np.intp)


def compute_confusion_matrix(y_true: Array, y_pred: Array, class_count: int) -> Array:
    """Return counts, with a row for each true class. Unknown devices are left out."""
    cells = (y_true * class_count + y_pred)[y_true >= 0]
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_balanced_accuracy(y_true: Array, y_pred: Array) -> float:
    """Return the mean recall of the known devices that occur in `y_true`."""
    return compute_classification_metrics(y_true, y_pred)["balanced_accuracy"]


def compute_classification_metrics(y_true: Array, y_pred: Array) -> dict[str, float]:
    """Return accuracy, balanced accuracy, macro F1 and the count of known devices' bursts."""
    y_true, y_pred = y_true[y_true >= 0], y_pred[y_true >= 0]
    class_count = max(y_true.max(), y_pred.max()) + 1
    correct, true, predicted = (
        np.bincount(y, minlength=class_count) for y in (y_true[y_true == y_pred], y_true, y_pred)
    )
    total = true + predicted
    return {
        "accuracy": float(correct.sum() / len(y_true)),
        "balanced_accuracy": float(np.mean(correct[true > 0] / true[true > 0])),
        "f_score": float(np.mean(2 * correct[total > 0] / total[total > 0])),
        "bursts": len(y_true),
    }


def compute_decision_rates(y_true: Array, y_pred: Array, decisions: Array) -> dict[str, float]:
    """Return the rates of the open-set decisions.

    Of enrolled devices' bursts, `true_accept_rate`, `misidentification_rate`, `inconclusive_rate`
    and `false_alarms` (FRR) sum to 1. Of unknown devices' bursts, if there are any, `misses` (FAR)
    are accepted, and `true_reject_rate` rejected.
    """
    is_accepted, is_rejected, is_unknown = decisions == "accept", decisions == "reject", y_true < 0
    outcomes = {
        "true_accept_rate": (is_accepted & (y_pred == y_true))[~is_unknown],
        "misidentification_rate": (is_accepted & (y_pred != y_true))[~is_unknown],
        "inconclusive_rate": (decisions == "inconclusive")[~is_unknown],
        "false_alarms": is_rejected[~is_unknown],
        "misses": is_accepted[is_unknown],
        "true_reject_rate": is_rejected[is_unknown],
    }
    return {name: float(outcome.mean()) for name, outcome in outcomes.items() if len(outcome)}


def compute_open_set_metrics(distances: Array, is_unknown: Array) -> dict[str, float]:
    """Return the area under the ROC curve (AUC) and the equal error rate (EER).

    The EER is interpolated linearly at the threshold where the false rejection rate (FRR) equals
    the false acceptance rate (FAR), which is 1 minus the true positive rate (TPR).
    """
    from sklearn import metrics

    frr, tpr, _ = metrics.roc_curve(is_unknown, distances)
    return {"auc": float(metrics.auc(frr, tpr)), "eer": float(np.interp(1, frr + tpr, frr))}


def score_confound_baseline(
    values: Array, labels: Array, test_values: Array, test_labels: Array
) -> float | None:
    """Return the balanced accuracy of a nearest-median classifier on one scalar feature.

    The result is None if no test label occurs in `labels`.
    """
    device_rows = group_rows_by_label(labels)
    medians = np.array([np.median(values[rows]) for rows in device_rows.values()])
    y_true = encode_labels(test_labels, list(device_rows))
    y_pred = np.array([np.abs(value - medians).argmin() for value in test_values])
    return compute_balanced_accuracy(y_true, y_pred) if (y_true >= 0).any() else None
