"""Writes the states and pickles that later releases must load: `python -m tests.stored.write`."""

import pickle
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch

import streammetrics as sm
from streammetrics import compat
from tests.kinds import ACCUMULATOR_FACTORIES, make_update_arguments, make_updated_accumulator, update_with_rows

METRIC_FACTORIES = {
    "binary guess": lambda: compat.BinaryF1Score(0.4),
    "binary declared": lambda: compat.BinaryFBetaScore(2.0, scores="probabilities", zero_division=1),
    "binary rows": lambda: compat.BinaryAccuracy(multidim_average="samplewise"),
    "binary auroc": compat.BinaryAUROC,
    "binary binned ap": lambda: compat.BinaryAveragePrecision(max_bytes=600, scores="probabilities"),
    "multiclass top 2": lambda: compat.MulticlassAccuracy(5, top_k=2, ignore_index=0),
    "multiclass matrix": lambda: compat.MulticlassConfusionMatrix(5, normalize="true"),
    "multiclass kappa": lambda: compat.MulticlassCohenKappa(5, weights="quadratic"),
    "multiclass auroc": lambda: compat.MulticlassAUROC(5, average="weighted"),
    "multiclass as metric": lambda: compat.AsMetric(sm.Multiclass(5), sm.Result.f1),
    "multiclass curves as metric": lambda: compat.AsMetric(sm.MulticlassCurves(5), sm.CurvesResult.auroc),
    "multilabel jaccard": lambda: compat.MultilabelJaccardIndex(5, 0.2, average=None),
    "multilabel ap": lambda: compat.MultilabelAveragePrecision(5),
}
MORE_METRIC_FACTORIES = {
    "mean": compat.MeanMetric,
    "binary calibration error": compat.BinaryCalibrationError,
    "multiclass calibration error": lambda: compat.MulticlassCalibrationError(5, n_bins=7, norm="l2"),
    "multiclass exact match": lambda: compat.MulticlassExactMatch(5),
    "multilabel exact match": lambda: compat.MultilabelExactMatch(5, 0.3),
    "multiclass metrics": lambda: compat.MetricCollection([compat.MulticlassF1Score(5), compat.MulticlassAUROC(5)]),
}


def pickle_to_tensor(value):
    return torch.tensor(list(pickle.dumps(value)), dtype=torch.uint8)


def unpickle_from_tensor(tensor):
    return pickle.loads(tensor.numpy().tobytes())


def serialize_accumulator(kind):
    metric = make_updated_accumulator(kind, range(20), weighted=True)
    metric.load_state_dict(metric.state_dict())
    update_with_rows(metric, kind, range(20, 30))
    return {
        "total": metric.state_dict(),
        "local": metric.state_dict(sync=False),
        "pickle": pickle_to_tensor(metric),
        "scores": metric.compute().to_dict(per_class=True),
    }


def serialize_compat_metric(name):
    metric = (METRIC_FACTORIES | MORE_METRIC_FACTORIES)[name]()
    metric.persistent(True)
    metric(*make_update_arguments(name, range(20))[0])
    metric.update(*make_update_arguments(name, range(20, 30))[0])
    with ExitStack() as stack:
        for member in metric.values() if isinstance(metric, compat.MetricCollection) else [metric]:
            stack.enter_context(member.sync_context(lambda value, group: [value], distributed_available=lambda: True))
        total = dict(metric.state_dict())
    entry = {
        "local": dict(metric.state_dict()),
        "total": total,
        "pickle": pickle_to_tensor(metric),
        "value": metric.compute(),
    }
    metric.update(*make_update_arguments(name, range(30, 50))[0])
    return entry | {"value after 50 rows": metric.compute()}


def compute_results():
    results = {kind: make_updated_accumulator(kind, range(30)).compute() for kind in ACCUMULATOR_FACTORIES}
    results |= {
        f"{kind}, weighted": make_updated_accumulator(kind, range(30), weighted=True).compute()
        for kind in ACCUMULATOR_FACTORIES
    }
    results |= {f"{kind} at 0.3": results[kind].at(0.3) for kind in ("binary curves", "multiclass bins")}
    return results | {"one group": results["grouped"]["q"], "one side": results["paired"].b}


def serialize_result(result):
    uncached_pickle, scores = (
        pickle_to_tensor(result),
        result.to_dict(per_class=True),
    )  # reading fills a result's caches
    return {
        "unread": uncached_pickle,
        "read": pickle_to_tensor(result),
        "report": pickle_to_tensor(result.report()),
        "scores": scores,
    }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The scores were binned")
    stem = Path(__file__).with_name(f"format-{sm.Binary().state_dict()['format']}")
    torch.save({kind: serialize_accumulator(kind) for kind in ACCUMULATOR_FACTORIES}, f"{stem}.pt")
    torch.save({name: serialize_compat_metric(name) for name in METRIC_FACTORIES}, f"{stem}-compat.pt")
    torch.save({name: serialize_compat_metric(name) for name in MORE_METRIC_FACTORIES}, f"{stem}-compat-more.pt")
    torch.save({name: serialize_result(result) for name, result in compute_results().items()}, f"{stem}-results.pt")
