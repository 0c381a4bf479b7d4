import inspect
import pickle
import re

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from torchmetrics import classification as torchmetrics_classes
from torchmetrics.wrappers import ClasswiseWrapper, MetricTracker

import streammetrics as sm
from streammetrics import compat
from tests.compat.helpers import CLASS_NAMES, TASKS, assert_tensors_close, get_functional
from tests.helpers import assert_close, choose_random, rngs, to_tensor

pytestmark = pytest.mark.filterwarnings("ignore:::torchmetrics")
CURVE_SUFFIXES = ("AUROC", "ROC", "PrecisionRecallCurve", "AveragePrecision", "CalibrationError")
UNCOMPARED_ATTRIBUTES = ("update", "compute", "validate_args")  # torchmetrics' AUROC drops validate_args.
WRAPPER_NAMES = sorted(set(compat.__all__) - {*CLASS_NAMES, "AsMetric", "MeanMetric", "MetricCollection"})


def make_random_arguments(rng, name, class_count):
    is_curve, is_multiclass = name.endswith(CURVE_SUFFIXES), name.startswith("Multiclass")
    choices = {
        "num_classes": [class_count], "num_labels": [class_count], "beta": [0.5, 2.0], "threshold": [0.5, 0.3],
        "top_k": [1, 1, 2],
        "average": ["macro", "weighted", "none", None] + ["micro"] * (not (is_curve and is_multiclass)),
        "multidim_average": ["global", "global", "samplewise"], "validate_args": [True, False],
        "ignore_index": [None, -1, 255] + [0] * (is_multiclass and not is_curve), "zero_division": [0, 1],
        "weights": [None, "linear", "quadratic"], "normalize": [None, "true", "pred", "all"],
        "thresholds": [None, None, 8, [0.0, 0.25, 0.5, 0.77, 1.0]], "max_fpr": [None, 0.3],
        "n_bins": [15, 7], "norm": ["l1", "l2", "max"],
    }  # fmt: skip
    if name in {"MulticlassROC", "MulticlassPrecisionRecallCurve"}:
        choices["average"] = [None, "micro", "macro"]
    parameter_names = {*inspect.signature(getattr(torchmetrics_classes, name).__init__).parameters}
    parameter_names |= (
        {"zero_division"} if name.endswith(("Recall", "yPrecision", "sPrecision", "lPrecision")) else set()
    )
    arguments = {key: choose_random(rng, values) for key, values in choices.items() if key in parameter_names}
    if arguments.get("average") == "micro" and is_multiclass and is_curve:
        arguments["thresholds"] = None  # torchmetrics' classes cannot do both
    if arguments.get("top_k") == 2 and "multidim_average" in arguments:
        arguments["multidim_average"] = "global"  # torchmetrics cannot do both
    if name == "MultilabelStatScores" and arguments["average"] == "weighted":
        arguments["multidim_average"] = "global"  # torchmetrics weights each row by the total support.
    return arguments


def make_random_batch(rng, name, class_count, arguments, preds_type):
    is_curve, is_multiclass = name.endswith(CURVE_SUFFIXES), name.startswith("Multiclass")
    extra_shape = (
        (4,)
        if arguments.get("multidim_average") == "samplewise" or (rng.random() < 0.3 and arguments.get("top_k") != 2)
        else ()
    )
    row_count = 24 if is_curve or "Matthews" in name else rng.integers(2, 12)
    shape = (row_count, *[class_count] * name.startswith("Multilabel"), *extra_shape)
    target = to_tensor(rng.integers(0, class_count if is_multiclass else 2, shape))
    if arguments["ignore_index"] is not None:
        target[to_tensor(rng.random(shape) < 0.2)] = arguments["ignore_index"]
    if is_multiclass:
        logits = to_tensor(
            rng.normal(size=(row_count, class_count, *extra_shape)) * 2
        ).float()  # Saturated softmax outputs would tie.
        preds = {"logits": logits, "labels": logits.argmax(1), "probabilities": logits.softmax(1)}[preds_type]
    else:
        logits = to_tensor(rng.normal(size=shape).round() * 2).float()
        preds = {
            "logits": logits,
            "labels": (logits > 0).long(),
            "probabilities": to_tensor(rng.random(shape).round(1)).float(),
        }[preds_type]
        preds.view(-1)[0] = -3 if preds_type == "logits" else 0
        if is_curve and preds_type == "probabilities":  # Keep ties, and avoid bin edges.
            preds = preds * 0.9 + 0.013
    for class_index in (
        range(class_count if is_multiclass else 2) if row_count == 24 else (1,)
    ):  # no class is absent from a curve
        target[class_index if row_count == 24 else 0] = class_index
    if name.endswith("ExactMatch"):  # Some rows match exactly, and none is fully ignored.
        first_column = target[:, 0] if target.ndim > 1 else target
        first_column[first_column == arguments["ignore_index"]] = 1
        if preds_type == "labels":
            preds[::2] = target[::2].clamp(0, class_count - 1 if is_multiclass else 1)
    return preds, target


@settings(max_examples=10)
@given(rng=rngs)
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_values_shapes_and_dtypes_match_torchmetrics(name, rng, monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_BACKEND", choose_random(rng, ["cpu", "portable"]))
    class_count = choose_random(rng, [3, 5] if name.endswith((*CURVE_SUFFIXES, "Coef")) else [2, 3, 5, 40])
    arguments = make_random_arguments(rng, name, class_count)
    needs_scores = arguments.get("top_k") == 2 or name.endswith(CURVE_SUFFIXES)
    preds_type = choose_random(rng, ["logits", "probabilities"] + ["labels"] * (not needs_scores))
    metric, reference = getattr(compat, name)(**arguments), getattr(torchmetrics_classes, name)(**arguments)
    for _ in range(2):
        for uses_forward in (True, False, True):
            batch = make_random_batch(rng, name, class_count, arguments, preds_type)
            if uses_forward:
                assert_tensors_close(metric(*batch), reference(*batch))
            else:
                metric.update(*batch)
                reference.update(*batch)
                metric = pickle.loads(pickle.dumps(metric.clone()))
        assert_tensors_close(metric.compute(), reference.compute())
        metric.reset()
        reference.reset()
    function, expected = get_functional(compat, name), get_functional(torchmetrics, name)
    arguments = {key: value for key, value in arguments.items() if key in inspect.signature(expected).parameters}
    for _ in range(2):
        batch = make_random_batch(rng, name, class_count, arguments, preds_type)
        assert_tensors_close(function(*batch, **arguments), expected(*batch, **arguments))


@pytest.mark.parametrize("name", CLASS_NAMES + WRAPPER_NAMES)
def test_arguments_keep_their_order_and_defaults(name):
    def get_defaults(library):
        metric_class = getattr(library, name)
        parameters = inspect.signature(
            metric_class.__new__ if name in WRAPPER_NAMES else metric_class.__init__
        ).parameters
        return [
            (key, None if key == "num_classes" else parameter.default)
            for key, parameter in list(parameters.items())[1:-1]
        ]

    assert get_defaults(compat)[: len(get_defaults(torchmetrics_classes))] == get_defaults(torchmetrics_classes)
    parameter_names, expected = (
        list(inspect.signature(get_functional(library, name)).parameters) for library in (compat, torchmetrics)
    )
    assert parameter_names[: len(expected)] == expected
    assert all(f"    {argument}: " in get_functional(compat, name).__doc__ for argument in parameter_names)
    assert all(f"    {argument}: " in getattr(compat, name).__doc__ for argument, _ in get_defaults(compat))


@pytest.mark.parametrize("name", WRAPPER_NAMES)
def test_task_wrappers(name):
    for task in [task.lower() for task in TASKS if task + name in CLASS_NAMES]:
        sizes = {"num_labels": 3} if task == "multilabel" else {"num_classes": 3}
        metric, reference = (getattr(library, name)(task=task, **sizes) for library in (compat, torchmetrics_classes))
        assert isinstance(metric, torchmetrics.Metric) and type(metric).__name__ == type(reference).__name__
        for attribute in {*vars(reference), "beta", "higher_is_better"} - {
            *reference._defaults,
            *UNCOMPARED_ATTRIBUTES,
        }:
            if hasattr(reference, attribute) and not attribute.startswith("_"):
                assert getattr(metric, attribute) == getattr(reference, attribute), attribute
        batch = make_random_batch(np.random.default_rng(0), type(metric).__name__, 3, {"ignore_index": None}, "logits")
        assert_tensors_close(
            *(get_functional(library, name)(*batch, task, **sizes) for library in (compat, torchmetrics))
        )
    with pytest.raises(ValueError) as expected:
        getattr(torchmetrics_classes, name)("regression")
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        getattr(compat, name)("regression")


def test_different_thresholds_do_not_share_a_compute_group():
    collection = torchmetrics.MetricCollection({"low": compat.BinaryRecall(0.3), "high": compat.BinaryRecall(0.7)})
    collection.update(to_tensor([0.9, 0.1]), to_tensor([1, 0]))
    collection.update(to_tensor([0.5, 0.5]), to_tensor([1, 1]))
    assert_close([collection.compute()[key] for key in ("low", "high")], [1, 1 / 3], 1e-7)


def test_score_type_is_detected_once_per_stream(backend):
    metric, declared = compat.BinaryF1Score(), compat.BinaryF1Score(scores="logits")
    ambiguous_batch, logit_batch = (
        [*map(backend.move_to_device, batch)]
        for batch in ((to_tensor([0.3, 0.1]), to_tensor([1, 1])), (to_tensor([-2.0, 3]), to_tensor([0, 1])))
    )
    with backend.forbid_cuda_sync():
        steps = [metric(*ambiguous_batch), metric(*logit_batch), metric(*ambiguous_batch), declared(*ambiguous_batch)]
    assert (steps, metric.compute()) == ([0, 1, 1, 1], 1)
    backend.assert_rejects_batch(
        compat.BinaryF1Score(scores="probabilities").accumulators[0], *logit_batch, match="logits"
    )

    scores, target = torch.rand(40, 3), torch.arange(40) % 3
    scores[-5:, 0], auroc = 5, compat.MulticlassAUROC(3)
    for batch in zip(scores.split(10), target.split(10), strict=True):
        backend.update(auroc, *batch)
    assert_tensors_close(auroc.compute(), torchmetrics_classes.MulticlassAUROC(3)(scores, target))


@pytest.mark.parametrize("name", ["MulticlassAUROC", "MulticlassCalibrationError"])
def test_detected_score_type_survives_checkpoint_until_reset(name):
    generator = torch.Generator().manual_seed(0)
    logits, target = torch.randn(4, 30, 3, generator=generator), torch.randint(3, (4, 30), generator=generator)
    stream = [logits[0].softmax(1), logits[1], logits[2].softmax(1), logits[3].softmax(1)]
    metric, resumed, expected = (
        getattr(compat, name)(3),
        getattr(compat, name)(3),
        getattr(torchmetrics_classes, name)(3),
    )
    for scores, labels in zip(stream[:3], target, strict=False):
        metric.update(scores, labels)
    metric.persistent(True)
    resumed.load_state_dict(metric.state_dict())
    resumed.update(stream[3], target[3])
    assert_tensors_close(resumed.compute(), expected(torch.cat(stream), target.flatten()))
    metric.reset()
    metric.update(stream[0], target[0])
    assert_tensors_close(metric.compute(), expected(stream[0], target[0]))


def test_edge_cases_that_differ_from_torchmetrics():
    assert compat.BinaryMatthewsCorrCoef()(to_tensor([1, 1, 1, 1]), to_tensor([1, 1, 1, 0])) == 0
    assert compat.BinaryAUROC()(to_tensor([20.0, 22, 25, 30]), to_tensor([0, 0, 1, 1])) == 1
    assert compat.BinaryF1Score()(to_tensor([0.005, -2], dtype=torch.bfloat16), to_tensor([1, 0])) == 1
    absent = compat.MulticlassAUROC(3)
    assert absent(to_tensor([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]), to_tensor([0, 1])) == absent.compute() == 1
    with pytest.raises(ValueError, match="nan"):
        compat.BinaryF1Score(validate_args=False).update(to_tensor([torch.nan]), to_tensor([1]))


def test_wrappers_from_torchmetrics():
    preds, target = to_tensor([0, 1, 1, 2]), to_tensor([0, 1, 2, 2])
    classwise = ClasswiseWrapper(compat.MulticlassRecall(3, average=None), labels=list("abc"))
    classwise.update(preds, target)
    assert classwise.compute() == {"multiclassrecall_a": 1, "multiclassrecall_b": 1, "multiclassrecall_c": 0.5}
    tracker = MetricTracker(compat.MulticlassAccuracy(3, average="micro"))
    for epoch_preds in (preds, target, target * 0):
        tracker.increment()
        tracker(epoch_preds, target)
    assert tracker.best_metric(return_step=True) == (1, 1) and tracker.compute_all().tolist() == [0.75, 1, 0.25]
    assert (1 - compat.BinaryAccuracy())(to_tensor([1, 1]), to_tensor([1, 0])) == 0.5


def test_state_is_saved_only_when_persistent():
    model, restored = (torch.nn.ModuleDict({"f1": compat.BinaryF1Score()}) for _ in range(2))
    model.f1.update(to_tensor([1, 0]), to_tensor([1, 1]))
    assert not model.to(torch.bfloat16).state_dict()
    model.f1.persistent(True)
    restored.load_state_dict(model.state_dict())
    assert restored.f1.update_called
    assert_tensors_close(restored.f1.compute(), to_tensor(2 / 3))
    restored.f1.merge_state(model.f1)
    assert_tensors_close(restored.f1.set_dtype(torch.float64).compute(), to_tensor(2 / 3, dtype=torch.float64))
    with pytest.raises(ValueError, match="threshold"):
        torch.nn.ModuleDict({"f1": compat.BinaryF1Score(0.9)}).load_state_dict(model.state_dict())


def test_any_accumulator_as_a_metric():
    spans = sm.Spans(["O", "B-x"])
    f1, table = compat.AsMetric(spans, lambda result: result.f1()), compat.AsMetric(spans, sm.SpanResult.to_dict)
    assert [
        f1(to_tensor([[1, 0]]), to_tensor([[1, 0]])),
        f1(to_tensor([[0, 1]]), to_tensor([[1, 0]])),
        f1.compute(),
    ] == [1, 0, 0.5]
    assert table(to_tensor([[1, 1]]), to_tensor([[1, 0]]))["precision"] == 0.5 and f1.result().n == 2


@pytest.mark.parametrize(
    ("make_metric", "name"),
    [
        (lambda: compat.BinaryAUROC(thresholds=1), "thresholds"),
        (lambda: compat.AUROC("binary", max_fpr=10), "max_fpr"),
        (lambda: compat.AUROC("multiclass", num_classes=3, max_fpr=0.1), "max_fpr"),
        (lambda: compat.BinaryF1Score(dist_sync_on_step=True), "dist_sync_on_step"),
        (lambda: compat.BinaryF1Score(dist_sync_fn=print), "dist_sync_fn"),
        (lambda: compat.BinaryF1Score(treshold=0.3), "treshold"),
        (lambda: compat.BinaryF1Score(average="macro"), "average"),
        (lambda: compat.MultilabelF1Score(3, top_k=2), "top_k"),
        (lambda: compat.BinaryAccuracy(zero_division=1), "zero_division"),
        (lambda: compat.Accuracy("multilabel", num_labels=3, top_k=2), "top_k"),
        (lambda: compat.Accuracy("multiclass"), "num_classes"),
        (lambda: compat.MulticlassAccuracy(average="micro"), "num_classes"),
        (lambda: compat.MulticlassF1Score(3, average="samples"), "average"),
    ],
)
def test_unsupported_argument_error_names_the_argument(make_metric, name):
    with pytest.raises(ValueError, match=name):
        make_metric()


@pytest.mark.parametrize("activation", [torch.sigmoid, lambda logits: logits])
def test_binned_auroc_is_accurate_for_each_score_type(activation):
    torch.manual_seed(0)
    target = torch.randint(2, (900_000,))
    preds, binned = activation((torch.randn(len(target)) + target) * 2 + 9), compat.BinaryAUROC(max_bytes=2**22)
    binned.update(preds, target)
    assert_close(binned.compute(), compat.BinaryAUROC()(preds, target), 1e-4)


def test_forward_agrees_with_compute_on_extreme_logits():
    metric = compat.MulticlassAUROC(2)
    assert metric([[torch.inf, 0], [0, 20], [0, 22], [0, 25]], [0, 0, 1, 1]) == metric.compute() == 1


def test_running_wrapper_and_setting_assignment_are_rejected():
    with pytest.raises(ValueError, match=r"full_state_update.*streammetrics\.Window"):
        torchmetrics.wrappers.Running(compat.BinaryAccuracy(), 2)
    with pytest.raises(AttributeError, match="threshold"):
        compat.BinaryAccuracy().threshold = 0.3


@pytest.mark.parametrize(
    "make_metric",
    [compat.BinaryAccuracy, compat.BinaryConfusionMatrix, compat.BinaryROC, compat.BinaryPrecisionRecallCurve],
)
def test_plot(make_metric):
    metric = make_metric()
    metric.update(to_tensor([1, 0]), to_tensor([1, 1]))
    figure, ax = metric.plot()
    assert ax in figure.axes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["AUROC", "AveragePrecision"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_forward_agrees_with_compute_on_ties_and_ignored_nans(backend, task, name, dtype):
    torch.manual_seed(0)
    preds = torch.randint(5, (60,) if task == "binary" else (60, 3)).div(4).to(dtype)
    target = torch.randint(3, (60,)) if task == "multiclass" else torch.randint(2, preds.shape)
    preds[:7], target[:7] = torch.nan, 255
    preds, target = backend.move_to_device(preds.requires_grad_()), backend.move_to_device(target.byte())
    metric = getattr(compat, name)(task, num_classes=3, num_labels=3, ignore_index=255)
    assert metric(preds[:0], target[:0]).isnan()
    assert_close(metric(preds, target).cpu(), metric.compute(), 1e-6)


@pytest.mark.parametrize("name", ["BinaryAccuracy", "BinaryCalibrationError", "BinaryAUROC"])
@pytest.mark.parametrize("index", [0, 4999])
def test_single_out_of_range_score_does_not_imply_logits(backend, name, index):
    preds, target, metric = torch.linspace(0, 1, 5000), torch.arange(5000) % 2, getattr(compat, name)()
    preds[index] = 1.02
    for arguments in zip(preds.split(1000), target.split(1000), strict=True):
        backend.update(metric, *arguments)
    with pytest.raises(ValueError, match=r'1 of 5,000 scores.*scores="logits".*scores="probabilities"'):
        metric.compute()
    backend.update(metric, preds - 3, target)  # These scores imply logits, and earlier counts remain.
    declared = getattr(compat, name)(scores="logits")
    backend.update(declared, torch.cat([preds, preds - 3]), target.repeat(2))
    torch.testing.assert_close(metric.compute(), declared.compute())


def test_single_unnormalized_row_does_not_imply_logits():
    preds, target = torch.full((2000, 4), 0.25), torch.arange(2000) % 4
    preds[7] *= 0.9
    with pytest.raises(ValueError, match="1 of 2,000 scores"):
        compat.MulticlassCalibrationError(4)(preds, target)
    with pytest.raises(ValueError, match="1 of 2,000 scores"):
        compat.functional.accuracy(preds[:, 0].index_fill(0, torch.tensor([7]), -0.1), target % 2, "binary")
