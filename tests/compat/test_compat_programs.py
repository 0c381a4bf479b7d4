"""Subclassing, collections, scripting, checkpoints and imports of the torchmetrics-compatible classes."""

import copy
import inspect
import io
import pickle
import re
import warnings

import pytest
import torch
import torchmetrics
from hypothesis import given
from torch.nn.functional import one_hot
from torchmetrics.utilities import dim_zero_cat

import streammetrics as sm
from streammetrics import compat
from tests.compat.helpers import CLASS_NAMES, assert_tensors_close, get_functional
from tests.helpers import assert_close, choose_random, rngs, run_python, to_tensor

pytestmark = pytest.mark.filterwarnings("ignore:::torchmetrics")
PREDS, TARGET = to_tensor([0, 2, 2, 1, 0, 0]), to_tensor([0, 1, 2, 2, 1, 0])


def generate_batches(class_count=None, row_counts=(12, 12, 12, 17)):
    torch.manual_seed(0)
    for row_count in row_counts:
        yield (
            (torch.randn(row_count, class_count).softmax(1), torch.arange(row_count) % class_count)
            if class_count
            else (torch.rand(row_count), torch.arange(row_count) % 2)
        )


def assert_matches_reference(metric, reference, inputs):
    for _ in range(2):
        for index, batch in enumerate(inputs):
            if index % 2:
                metric.update(*batch)
                reference.update(*batch)
            else:
                assert_tensors_close(metric(*batch), reference(*batch))
            assert_tensors_close(metric.compute(), reference.compute())
        metric = copy.deepcopy(metric)
        metric.reset()
        reference.reset()


def make_subclasses(base):
    class Flipped(base):
        def update(self, preds, target):
            super().update(1 - preds, target)

    class Complement(base):
        def compute(self):
            return 1 - super().compute()

    class StatefulSubclass(base):
        def __init__(self, scale=2):
            super().__init__(ignore_index=-1)
            self.scale = scale
            self.add_state("calls", to_tensor(0), "sum")

        def update(self, preds, target, mask=None):
            self.calls += 1
            super().update(preds[2:], target[2:])

        def compute(self):
            return {"scaled": self.scale * super().compute(), "calls": self.calls}

    class FullStateSubclass(StatefulSubclass):
        full_state_update = True

    return Flipped, Complement, StatefulSubclass, FullStateSubclass


@pytest.mark.parametrize("name", ["BinaryAccuracy", "BinaryAUROC", "BinaryCalibrationError"])
def test_subclasses_give_torchmetrics_values(name):
    subclass_lists = make_subclasses(getattr(compat, name)), make_subclasses(getattr(torchmetrics.classification, name))
    for metric, reference in zip(*subclass_lists, strict=True):
        assert_matches_reference(metric(), reference(), [*generate_batches()])
    assert "scale" in inspect.signature(subclass_lists[0][2]).parameters


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_subclasses_can_read_torchmetrics_states(average):
    def make_metrics(library):
        class Stats(library.classification.MulticlassStatScores):
            def compute(self):
                return [*self._final_state(), self.tp]

        class Trace(library.classification.MulticlassConfusionMatrix):
            def compute(self):
                return self.confmat.trace()

        return Stats(3, average=average), Trace(3)

    for metric, reference in zip(make_metrics(compat), make_metrics(torchmetrics), strict=True):
        assert_matches_reference(metric, reference, [*generate_batches(3)])


@pytest.mark.parametrize("collection_class", [torchmetrics.MetricCollection, compat.MetricCollection])
@pytest.mark.parametrize("groups", [True, False, [["r", "f"]]])
@pytest.mark.parametrize("class_count", [None, 3])
def test_collections(collection_class, groups, class_count):
    def make_members(library):
        task = {"task": "multiclass", "num_classes": 3, "average": "macro"} if class_count else {"task": "binary"}
        matrix = library.ConfusionMatrix(task["task"], 0.3, class_count)
        return {"r": library.Recall(**task), "f": library.F1Score(**task), "matrix": matrix}

    metric = collection_class(make_members(compat), prefix="val/", compute_groups=groups)
    reference = torchmetrics.MetricCollection(make_members(torchmetrics), prefix="val/", compute_groups=False)
    assert_matches_reference(metric, reference, [*generate_batches(class_count, (12, 12, 12, 9000, 17, 9000))])


def test_compute_group_member_updates_independently():
    recall, f1 = compat.MulticlassRecall(3), compat.MulticlassF1Score(3)
    collection = torchmetrics.MetricCollection({"r": recall, "f": f1}, compute_groups=[["r", "f"]])
    collection.update(PREDS, TARGET)
    assert_close(collection.compute()["f"], 0.4333, 1e-4)
    f1(TARGET, TARGET)
    assert f1.compute() > 0.7 and recall.compute() == 0.5
    mismatched_metrics = {"low": compat.BinaryRecall(0.3), "high": compat.BinaryRecall(0.7)}
    with pytest.raises(ValueError, match="compute_groups"):
        torchmetrics.MetricCollection(mismatched_metrics, compute_groups=[["low", "high"]]).update(
            to_tensor([0.5]), to_tensor([1])
        )


def test_collection_members_drop_padding_independently():
    collection = compat.MetricCollection({"all": compat.BinaryStatScores(), "real": compat.BinaryStatScores()})
    collection["real"].drop_padding(torch.utils.data.DistributedSampler(range(11), 2, 1))
    for _ in range(3):
        collection(to_tensor([1, 1]), to_tensor([1, 1]))
    assert {name: stats[-1] for name, stats in collection.compute().items()} == {"all": 6, "real": 5}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.f1, self.auroc = torch.nn.Linear(1, 1), compat.BinaryF1Score(), compat.BinaryAUROC(thresholds=5)
        self.loss, self.collection = compat.MeanMetric(), compat.MetricCollection([compat.BinaryRecall()])
        self.recall = compat.AsMetric(sm.Binary(), lambda result: result.recall())

    def forward(self, x):
        return self.net(x)


def test_model_with_metrics_is_scripted_and_saved(tmp_path):
    from safetensors.torch import load_model, save_model

    model, from_safetensors = Model(), Model()
    assert_tensors_close(torch.jit.script(model)(to_tensor([1.0])), model(to_tensor([1.0])))
    for metric in list(model.children())[1:]:
        metric.persistent(True)
        metric(to_tensor([0.9, 0.2, 0.1]), to_tensor([1, 1, 0]))
    save_model(model, tmp_path / "model.safetensors")
    load_model(from_safetensors, tmp_path / "model.safetensors")
    torch.save(model, file := io.BytesIO())
    for loaded in (from_safetensors, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        for name in ("f1", "auroc", "loss", "collection", "recall"):
            assert_tensors_close(getattr(loaded, name).compute(), getattr(model, name).compute())
    with pytest.raises(ValueError, match="damaged"):
        model.f1.load_state_dict({"accumulators": torch.ones(99, dtype=torch.uint8)})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_counts_survive_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint

    saved, restored = compat.MulticlassF1Score(3), compat.MulticlassF1Score(3)
    saved.update(PREDS, TARGET)
    for metric in (saved, restored):
        metric.persistent(True)
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(state := restored.state_dict(), checkpoint_id=tmp_path)
    restored.load_state_dict(state)
    assert restored.compute() == saved.compute()


def test_collection_of_accumulators_as_a_metric():
    collection = sm.Collection({"class": sm.Multiclass(3), "loss": sm.Mean()})
    metric = compat.AsMetric(collection, lambda result: result.to_dict())
    assert metric(PREDS, TARGET, loss=torch.ones(6))["class/accuracy"] == 0.5
    metric.update(TARGET, TARGET, loss=torch.zeros(6))
    assert metric.clone().compute()["loss"] == 0.5


@pytest.mark.parametrize("name", ["BinaryF1Score", "BinaryAUROC", "BinaryCalibrationError"])
@pytest.mark.parametrize("subclassed", [False, True])
def test_exception_leaves_state_unchanged(name, subclassed):
    def get_state():
        return [accumulator.state_dict()["checksum"] for accumulator in metric.accumulators], metric.update_count

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    metric_class = getattr(compat, name)
    metric, valid_batch = (make_subclasses(metric_class)[1] if subclassed else metric_class)(), next(generate_batches())
    for _ in range(3):
        metric(*valid_batch)
    initial_state, value = get_state(), metric.compute()
    with pytest.raises(ValueError, match="target holds 7"):
        metric(valid_batch[0], valid_batch[1] * 7)
    metric._compute_value = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        metric(*valid_batch)
    del metric._compute_value
    assert get_state() == initial_state and metric.compute() == value and metric._to_sync
    if len(metric.accumulators) > 1:
        metric.accumulators[1]._update_local_states, metric.accumulators[1]._local_states[0].fast_path = (
            raise_interrupt,
            None,
        )
        with pytest.raises(KeyboardInterrupt):
            metric.update(*valid_batch)
        assert get_state()[0] == initial_state[0]


@pytest.mark.parametrize("name", [name for name in CLASS_NAMES if not name.startswith("Multilabel")])
def test_one_hot_soft_and_two_columns(name):
    is_binary = name.startswith("Binary")
    arguments = ({} if is_binary else {"num_classes": 3}) | ({"beta": 2.0} if "FBeta" in name else {})
    logits, target = (
        torch.randn(12, 2 if is_binary else 3, generator=torch.manual_seed(0)),
        torch.arange(12) % (3 - is_binary),
    )
    expected = getattr(compat, name)(**arguments)(logits.softmax(1)[:, 1] if is_binary else logits, target)
    one_hot_target = one_hot(target)
    for preds, encoded_target, is_one_hot in (
        (logits, one_hot_target, None),
        (logits.softmax(1), one_hot_target * 0.7 + 0.3 / one_hot_target.shape[1], True),
    ):
        called, updated = (getattr(compat, name)(**arguments, one_hot=is_one_hot) for _ in range(2))
        updated.update(preds, encoded_target)
        for value in (called(preds, encoded_target), called.compute(), updated.compute()):
            assert_tensors_close(value, expected)
        assert_tensors_close(get_functional(compat, name)(preds, encoded_target, **arguments), expected)
    assert_tensors_close(getattr(compat, name)(**arguments)(logits, target), expected)


def test_one_hot_predictions_and_declared_label_maps():
    assert compat.MulticlassAccuracy(3, average="micro")(one_hot(PREDS), one_hot(TARGET)) == 0.5
    assert_close(
        compat.MulticlassAccuracy(3, average="micro", one_hot=False)(one_hot(PREDS), one_hot(TARGET)), 2 / 3, 1e-6
    )


def test_missing_prediction_can_count_as_wrong():
    preds, target = to_tensor([0.9, 0.1, torch.nan, torch.nan]), to_tensor([1, 0, 1, 0])
    assert compat.BinaryAccuracy(on_invalid="wrong")(preds, target) == 0.5
    assert (
        compat.functional.accuracy(
            to_tensor([0, 7]), to_tensor([0, 1]), "multiclass", num_classes=3, on_invalid="wrong"
        )
        == 0.5
    )
    for name in ("BinaryMatthewsCorrCoef", "BinaryCohenKappa"):
        assert 0 < getattr(compat, name)(on_invalid="wrong")(preds, target) < 1


@pytest.mark.parametrize("name", ["F1Score", "AUROC", "CalibrationError", "ExactMatch"])
@pytest.mark.filterwarnings("ignore:.*AUROC is NaN")
def test_errors_suggest_only_accepted_keywords(name):
    scores, labels = torch.rand(4, 5, 3), torch.zeros(4, 5, dtype=torch.long)
    inputs = [(scores, labels), (scores[:, 0] * torch.nan, labels[:, 0]), (scores, scores), (labels + 7, labels)]
    inputs += [(scores[:, 0, 0] * torch.nan, labels[:, 0]), (scores[:, 0], scores[:, 0]), (labels, scores)]
    for task, metric_class in getattr(compat, name)._task_classes.items():
        for batch in inputs:
            try:
                getattr(compat, name)(task, num_classes=3, **{"num_labels": 3} if task == "multilabel" else {})(*batch)
            except ValueError as error:
                assert set(re.findall(r"(\w+)=", str(error))) <= set(inspect.signature(metric_class).parameters), error


@given(rng=rngs)
def test_mean_metric(rng):
    strategy = choose_random(rng, ["ignore", "warn", "error", 2.5])
    inputs = []
    for shape in [(), (5,), (4, 3), ()]:
        value = to_tensor(rng.normal(size=shape)).float()
        if shape and strategy != "error":
            value.view(-1)[1] = torch.nan
        weights = [None, torch.rand(shape) + 1] + [3, torch.rand(shape[-1:])] * (strategy != 2.5)
        inputs.append((value if shape or rng.random() < 0.5 else value.item(), choose_random(rng, weights)))
    metric, reference = compat.MeanMetric(strategy), torchmetrics.MeanMetric(strategy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in inputs:
            assert_tensors_close(metric(*batch), reference(*copy.deepcopy(batch)))
            metric.update(*batch)
            reference.update(*copy.deepcopy(batch))
    assert any("left out" in str(warning.message) for warning in caught) == (strategy == "warn")
    assert_tensors_close(metric.compute(), reference.compute())


def test_mean_metric_drops_padding_and_applies_nan_strategy():
    mean = compat.MeanMetric("ignore")
    mean.drop_padding(torch.utils.data.DistributedSampler(range(7), 2, 1))
    mean.update(to_tensor([1.0, torch.nan, 3, 100]))
    assert mean.compute() == 2 and mean(torch.ones(2, device="meta")).is_meta
    assert compat.MeanMetric()(to_tensor(1.0, requires_grad=True)).requires_grad
    assert compat.MeanMetric("disable")(torch.nan).isnan()
    with pytest.raises(RuntimeError, match="nan"):
        compat.MeanMetric("error").update(torch.nan)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
@pytest.mark.parametrize("score", ["auroc", "average_precision"])
def test_device_areas_match_host_areas(backend, score, average):
    torch.manual_seed(0)
    scores, target = torch.randint(5, (60, 3)) / 4, torch.randint(-1, 2, (60, 3))
    scores[target < 0], curves = torch.nan, sm.MultilabelCurves(3, ignore_index=-1)
    curves.update(scores, target)
    metric_class = compat.MultilabelAUROC if score == "auroc" else compat.MultilabelAveragePrecision
    scores, target, metric = (
        backend.move_to_device(scores),
        backend.move_to_device(target),
        metric_class(3, average=average, ignore_index=-1),
    )
    with backend.forbid_cuda_sync():
        value = metric._score_batch_on_device(scores, target)
    assert_close(value.cpu(), getattr(curves.compute(), score)(average), 1e-6)


def test_functionals_reject_invalid_samples_on_every_backend(backend):
    for function in (compat.functional.accuracy, compat.functional.auroc):
        with pytest.raises(ValueError, match="target"):
            function(backend.move_to_device(to_tensor([0.2, 0.7])), backend.move_to_device(to_tensor([0, 7])), "binary")


def test_every_torchmetrics_name_is_importable():
    import streammetrics.compat.regression.mse
    from streammetrics.compat.classification.accuracy import Accuracy
    from streammetrics.compat.collections import MetricCollection
    from streammetrics.compat.functional.classification.accuracy import binary_accuracy
    from streammetrics.compat.functional.segmentation.mean_iou import mean_iou  # not loaded with torchmetrics
    from streammetrics.compat.wrappers import MetricTracker

    from streammetrics.compat.aggregation import MaxMetric, MeanMetric
    from streammetrics.compat.classification import BinaryHingeLoss
    from streammetrics.compat.functional import accuracy, mean_squared_error

    assert compat.functional.segmentation.mean_iou is mean_iou is torchmetrics.functional.segmentation.mean_iou
    with pytest.raises(ModuleNotFoundError):
        import streammetrics.compat.segmentatoin
    assert streammetrics.compat.regression.mse.MeanSquaredError is torchmetrics.MeanSquaredError
    assert (Accuracy, MeanMetric, MetricCollection) == (compat.Accuracy, compat.MeanMetric, compat.MetricCollection)
    assert (MaxMetric, MetricTracker) == (torchmetrics.MaxMetric, torchmetrics.MetricTracker)
    assert BinaryHingeLoss is torchmetrics.classification.BinaryHingeLoss
    assert mean_squared_error is torchmetrics.functional.mean_squared_error
    assert accuracy is compat.functional.classification.accuracy is not torchmetrics.functional.accuracy
    assert binary_accuracy.__module__ == "streammetrics.compat.functional.classification"
    assert all(hasattr(compat, name) for name in torchmetrics.__all__) and not hasattr(compat, "Acuracy")


@pytest.mark.slow
def test_typical_lightning_module_under_ddp_spawn(tmp_path):
    output = run_python(
        "-m", "tests.compat.lightning_template", tmp_path, env={"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    )
    assert output.count("checked rank") == 2


def test_writing_to_torchmetrics_states_is_an_error():
    class IncrementingSubclass(compat.BinaryF1Score):
        def update(self, preds, target):
            self.tp += (preds & target).sum()

    class ZeroingSubclass(compat.BinaryConfusionMatrix):
        def compute(self):
            self.confmat[0] = 0
            return super().compute()

    for metric in (IncrementingSubclass(), ZeroingSubclass()):
        with pytest.raises(AttributeError, match="a copy of the counts"), torch.inference_mode():
            metric(torch.tensor([1, 0]), torch.tensor([1, 1]))


def test_collection_drops_padding():
    collection = compat.MetricCollection([compat.BinaryRecall(), compat.BinaryAccuracy()])
    collection.drop_padding(sampler := torch.utils.data.DistributedSampler(range(5), num_replicas=2, rank=1))
    collection.update(torch.tensor([1, 1, 0]), torch.tensor([1, 1, 1]))
    assert list(collection.compute().values()) == [1, 1]
    with pytest.raises(ValueError, match="MaxMetric has no drop_padding"):
        compat.MetricCollection([compat.BinaryRecall(), compat.MaxMetric()]).drop_padding(sampler)


@pytest.mark.parametrize("metric_class", [compat.BinaryAUROC, compat.BinaryCalibrationError])
def test_probability_accumulator_is_skipped_after_logits(metric_class):
    metric, declared, target = metric_class(), metric_class(scores="logits"), torch.tensor([0, 1, 1])
    for preds in ([0.2, 0.9, 0.4], [-2.0, 0.5, 3], [0.1, 0.8, 0.3], [0.6, 0.8, 0.3]):
        for updated_metric in (metric, declared):
            updated_metric.update(torch.tensor(preds).repeat(40), target.repeat(40))
    assert metric.compute() == declared.compute() and metric.accumulators[1].compute().n == 4 * 40


def test_function_has_no_attributes_to_copy():
    function = compat.functional.accuracy
    assert vars(function) == {} and pickle.loads(pickle.dumps(function)) is function
    assert inspect.signature(function).parameters["threshold"].default == 0.5


def test_mean_follows_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        mean = compat.MeanMetric()
        assert mean(0.1).dtype == mean.compute().dtype == torch.float64 and mean.compute() == 0.1
    finally:
        torch.set_default_dtype(torch.float32)


def test_undefined_area_warns_with_reason():
    with pytest.warns(UserWarning, match="no positives, or for AUROC no negatives"):
        assert compat.functional.auroc(to_tensor([0.2, 0.7]), to_tensor([0, 0]), "binary").isnan()
    torch.manual_seed(0)
    bootstrap = torchmetrics.wrappers.BootStrapper(compat.AUROC("binary"), 100)
    bootstrap.update(torch.rand(60), torch.arange(60) < 3)
    with pytest.warns(UserWarning, match=r"use interval\(\)"):
        assert bootstrap.compute()["mean"].isnan()


def make_task_batch(task, class_count=3):
    generator = torch.Generator().manual_seed(0)
    preds = torch.randn(50, class_count, generator=generator) * 2
    target = torch.randint(class_count if task == "multiclass" else 2, preds.shape, generator=generator)
    return preds[:, 0] if task == "binary" else preds, target if task == "multilabel" else target[:, 0]


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("thresholds", [None, [0.2, 0.7, 0.5]])
def test_curve_states_are_readable(task, thresholds):
    (preds, target), options = make_task_batch(task), {"num_classes": 3, "num_labels": 3, "ignore_index": -1}
    target[:4] = -1
    metric, expected = (
        library.PrecisionRecallCurve(task, thresholds=thresholds, **options) for library in (compat, torchmetrics)
    )
    for updated_metric in (metric, expected):
        updated_metric.update(preds, target)
    for name in ("confmat",) if thresholds else ("preds", "target"):
        torch.testing.assert_close(dim_zero_cat(getattr(metric, name)), dim_zero_cat(getattr(expected, name)))
    with pytest.raises(AttributeError, match="writing to it would change nothing"):
        setattr(metric, "confmat", 0) if thresholds else metric.preds.append(preds)


@pytest.mark.parametrize(
    ("name", "task", "class_count", "options", "is_determined"),
    [
        ("F1Score", "binary", 1, {}, True),
        ("Specificity", "multilabel", 3, {}, True),
        ("F1Score", "multiclass", 2, {"average": "macro"}, True),
        ("F1Score", "multiclass", 40, {"average": "macro"}, True),
        ("ConfusionMatrix", "multiclass", 3, {}, True),
        ("MatthewsCorrCoef", "multiclass", 40, {}, True),
        ("F1Score", "multiclass", 40, {"average": "micro"}, False),
        ("F1Score", "multiclass", 3, {"average": "macro"}, False),
        ("AUROC", "binary", 1, {}, False),
    ],
)
def test_torchmetrics_state_dicts_load_or_raise(name, task, class_count, options, is_determined):
    sizes, arguments = {"num_classes": class_count, "num_labels": class_count}, make_task_batch(task, class_count)
    metric, expected = (getattr(library, name)(task, **sizes, **options) for library in (compat, torchmetrics))
    expected.persistent(True)
    metric.load_state_dict(expected.state_dict(), strict=False)  # An empty state determines every count.
    expected.update(*arguments)
    if not is_determined:
        with pytest.raises(ValueError, match="do not determine the counts"):
            metric.load_state_dict(expected.state_dict(), strict=False)
        return
    metric.load_state_dict(expected.state_dict(), strict=False)
    for updated_metric in (metric, expected):
        updated_metric.update(-arguments[0][:9], arguments[1][:9])
    torch.testing.assert_close(metric.compute(), expected.compute())


def test_torchmetrics_mean_state_dict_loads():
    metric, stored = compat.MeanMetric(), torchmetrics.MeanMetric()
    stored.persistent(True)
    stored.update(to_tensor([1.0, 2]), weight=3.0)
    metric.load_state_dict(stored.state_dict())
    metric.update(6.0, weight=3.0)
    assert metric.compute() == 3
