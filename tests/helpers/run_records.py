"""Run directories with chosen settings and predictions, derived from a stored run."""

import copy
import shutil

import numpy as np
from omegaconf import OmegaConf
from sklearn import metrics

from chirpmark.runs import run_directory as files


def write_run(
    template,
    directory,
    *overrides,
    accuracy=0.8,
    validation=0.5,
    devices=("a", "b", "c", "d"),
    unknown=(),
    burst_count=40,
    identity=None,
    data=None,
):
    """Write a run whose devices each have `burst_count` test bursts, and return it.

    An override whose key contains a dot or is a scalar setting is also applied to the config.
    """
    record = copy.deepcopy(template.record)
    settings = [
        item
        for item in overrides
        if not isinstance(record["config"].get(item.split("=")[0], {}), dict)
        or "." in item.split("=")[0]
    ]
    config = OmegaConf.merge(record["config"], OmegaConf.from_dotlist(settings))
    rng = np.random.default_rng(
        [config.seed, config.dataset.get("fold", 0), round(1000 * accuracy)]
    )
    labels = np.repeat([*devices, *unknown], burst_count)
    is_enrolled = np.isin(labels, devices)
    truth = np.arange(len(labels)) // burst_count
    predicted = np.array(devices)[(truth + (rng.random(len(labels)) > accuracy)) % len(devices)]
    distances = np.exp(rng.normal(np.where(is_enrolled, 0, accuracy), 0.3))
    decisions = np.array(["accept", "inconclusive", "reject"])[np.digitize(distances, [1.2, 2])]
    pairs = labels[is_enrolled], predicted[is_enrolled]
    scores = {
        "val/balanced_accuracy": validation,
        "test/accuracy": metrics.accuracy_score(*pairs),
        "test/balanced_accuracy": metrics.accuracy_score(*pairs),
        "train/bursts": 7 * config.dataset.bursts_per_device * len(devices) // 10,
    }
    if unknown:
        scores["test/auc"] = metrics.roc_auc_score(~is_enrolled, distances)
    record |= {
        "format": files.RUN_FORMAT_VERSION,
        "config": OmegaConf.to_container(config),
        "overrides": list(overrides),
        "identity": {"code": "0" * 32} | (identity or {}),
        "devices": list(devices),
        "confusion": metrics.confusion_matrix(*pairs, labels=list(devices)).tolist(),
    }
    record["data"] |= {"unknown": list(unknown), "split": config.dataset.split} | (data or {})
    columns = {"label": labels, "device": predicted, "distance": distances, "decision": decisions}
    rows = [
        dict(zip(columns, row, strict=True))
        for row in zip(*(c.tolist() for c in columns.values()), strict=True)
    ]
    files.write_text(directory / files.PREDICTIONS_FILE, files.format_csv(rows, list(columns)))
    files.write_json(directory / files.RECORD_FILE, record)
    files.write_json(directory / files.METRICS_FILE, template.metrics | scores)
    shutil.copy(template.directory / files.EXAMPLE_FILE, directory)
    return files.read_run(directory)
