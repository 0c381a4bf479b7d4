"""Each framework's evaluation on gloo processes matches scikit-learn on the whole data set."""

import importlib
import sys
import warnings
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from sklearn.metrics import confusion_matrix
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import streammetrics as sm
from streammetrics import compat
from streammetrics.core.loaders import find_shard_layout
from streammetrics.integrations.huggingface import ComputeMetrics
from tests.helpers import assert_close

CLASS_COUNT, TOKEN_COUNT = 3, 5
DATASET_SIZES = (24, 25, 101)  # 24 divides evenly, and 25 leaves a last batch of only padding.
GENERATOR = torch.Generator().manual_seed(0)
LOGITS = torch.randn(101, TOKEN_COUNT, CLASS_COUNT, generator=GENERATOR)
TARGET = torch.randint(CLASS_COUNT, (101, TOKEN_COUNT), generator=GENERATOR)
MASK = torch.arange(TOKEN_COUNT) <= torch.randint(TOKEN_COUNT, (101, 1), generator=GENERATOR)
pytestmark = pytest.mark.filterwarnings("error:.*(even out the ranks|exactly the same counts)")


def make_dataset(row_count):
    return TensorDataset(LOGITS[:row_count], TARGET[:row_count], MASK[:row_count])


def check_confusion_matrix(metric, row_count, mask=...):
    expected = confusion_matrix(
        TARGET[:row_count][mask].flatten(), LOGITS[:row_count][mask].argmax(-1).flatten(), labels=range(CLASS_COUNT)
    )
    actual = metric.compute() if isinstance(metric, torchmetrics.Metric) else metric.compute().confusion_matrix()
    np.testing.assert_array_equal(actual, expected)


def make_token_metric():
    return sm.Multiclass(CLASS_COUNT, class_dim=-1)


def create_unpadded_loader(row_count, batch_size=4):
    return DataLoader(
        make_dataset(row_count), batch_sampler=sm.EvaluationBatchSampler(make_dataset(row_count), batch_size)
    )


class IrregularStep:
    """Masks, sorts and averages its rows, so that padding could not be removed from its updates."""

    def __init__(self, has_collective=True):
        self.masked, self.sorted = make_token_metric(), make_token_metric()
        self.averaged = sm.Collection({"class": make_token_metric(), "loss": sm.Mean()})
        self.has_collective = has_collective

    def run_batch(self, batch):
        logits, target, mask = batch
        if self.has_collective:
            dist.all_reduce(reduced_ones := torch.ones(1))
            assert reduced_ones == dist.get_world_size()
        order = logits[:, 0, 0].argsort()
        self.masked.update(logits[mask], target[mask])
        self.sorted.update(logits[order], target[order])
        self.averaged.update(logits, target, loss=cross_entropy(logits.mT, target))

    def check_totals(self, row_count):
        check_confusion_matrix(self.masked, row_count, MASK[:row_count])
        check_confusion_matrix(self.sorted, row_count)
        assert_close(
            self.averaged.compute()["loss"].mean(), cross_entropy(LOGITS[:row_count].mT, TARGET[:row_count]), 1e-6
        )


def check_unpadded_loader(loader, row_count, has_collective=True):
    step = IrregularStep(has_collective)
    step.masked.drop_padding(loader)  # It has no effect.
    for batch in loader:
        step.run_batch(batch)
    step.check_totals(row_count)


@pytest.mark.ranks(2, 3, is_isolated=True)
def test_loader_created_before_process_group(rank, world_size, tmp_path):
    dist.destroy_process_group()
    loader = create_unpadded_loader(25)
    dist.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), world_size=world_size, rank=rank)
    check_unpadded_loader(loader, 25)


@pytest.mark.ranks(2, 3)
def test_evaluation_sampler_in_plain_loop(world_size):
    for row_count, batch_size in product(range(world_size, 4 * world_size + 2), (2, 4)):
        check_unpadded_loader(create_unpadded_loader(row_count, batch_size), row_count)
    for row_count, batch_size in ((1, 4), (7, 1)):  # The ranks' batch counts differ.
        check_unpadded_loader(create_unpadded_loader(row_count, batch_size), row_count, has_collective=False)


def check_sampler_under_lightning(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.unused, self.step = torch.nn.Parameter(torch.zeros(1)), IrregularStep()
            self.metrics = [self.step.masked, self.step.sorted, self.step.averaged]  # for the default callback

        def val_dataloader(self):
            return create_unpadded_loader(25)

        def validation_step(self, batch, index):
            self.step.run_batch(batch)

    for use_distributed_sampler, loader in product((True, False), (None, create_unpadded_loader(25))):
        trainer = make_lightning_trainer(package, use_distributed_sampler=use_distributed_sampler)
        trainer.validate(model := Model(), loader, verbose=False)
        model.step.check_totals(25)


def make_lightning_trainer(package, **arguments):
    return package.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy="ddp", logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False, **arguments,
    )  # fmt: skip


def check_padding_under_lightning(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.unused = torch.nn.Parameter(torch.zeros(1))
            self.row_metric, self.nested_metrics = (
                make_token_metric(),
                {"flat": [make_token_metric()], "masked": make_token_metric()},
            )
            self.compat_collection = torchmetrics.MetricCollection(
                {"matrix": compat.MulticlassConfusionMatrix(CLASS_COUNT)}
            )
            self.collection = sm.Collection({"class": make_token_metric(), "loss": sm.Mean()})

        def validation_step(self, batch, index):
            logits, target, mask = batch
            self.row_metric.update(logits, target)
            self.nested_metrics["flat"][0].update(logits.view(-1, CLASS_COUNT), target.view(-1))
            self.nested_metrics["masked"].update(logits[mask], target[mask])
            self.compat_collection(logits.view(-1, CLASS_COUNT), target.view(-1))
            self.collection.update(logits, target, loss=cross_entropy(logits.mT, target, reduction="none"))

        test_step = validation_step

    class MetricCallback(package.Callback):
        def __init__(self):
            self.metric = make_token_metric()

        def on_validation_batch_start(self, trainer, module, batch, index):
            self.metric.update(*batch[:2])

        on_test_batch_start = on_validation_batch_start

    for row_count, shuffle in product(DATASET_SIZES, (False, True)):
        model, callback = Model(), MetricCallback()
        trainer = make_lightning_trainer(package, callbacks=[callback])
        run_evaluation = trainer.test if shuffle else trainer.validate
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", r"Model\.nested_metrics\['masked'\] may have counted")
            run_evaluation(model, DataLoader(make_dataset(row_count), 4, shuffle), verbose=False)
        warning_count = torch.tensor(sum("may have counted" in str(warning.message) for warning in caught))
        dist.all_reduce(warning_count)
        for metric in (
            model.row_metric,
            model.nested_metrics["flat"][0],
            model.compat_collection["matrix"],
            model.collection["class"],
            callback.metric,
        ):
            check_confusion_matrix(metric, row_count)
        masked_metric, mask = model.nested_metrics["masked"], MASK[:row_count]
        if warning_count:  # Masked tokens cannot be matched to a batch's padding rows, so those count too.
            expected = confusion_matrix(TARGET[:row_count][mask], LOGITS[:row_count][mask].argmax(-1))
            padding_counts = masked_metric.compute().confusion_matrix() - expected
            assert padding_counts.min() >= 0
            assert 0 < padding_counts.sum() <= TOKEN_COUNT * (-row_count % dist.get_world_size())
        else:
            check_confusion_matrix(masked_metric, row_count, mask)
        assert_close(
            model.collection.compute()["loss"].mean(), cross_entropy(LOGITS[:row_count].mT, TARGET[:row_count]), 1e-6
        )


@pytest.mark.ranks(2, 3, is_isolated=True)
def test_pytorch_lightning_works_without_importing_lightning():
    check_padding_under_lightning(importlib.import_module("pytorch_lightning"))
    check_sampler_under_lightning(importlib.import_module("pytorch_lightning"))
    assert "lightning" not in sys.modules


@pytest.mark.ranks(2, 3)
def test_lightning_drops_padding():
    check_padding_under_lightning(importlib.import_module("lightning"))


@pytest.mark.ranks(2, 3)
def test_lightning_with_evaluation_sampler():
    check_sampler_under_lightning(importlib.import_module("lightning"))


def check_drop_padding(loader, row_count):
    row_metric, flattened_metric = make_token_metric(), make_token_metric()
    row_metric.drop_padding(loader)
    flattened_metric.drop_padding(loader)
    for _ in range(2):
        row_metric.reset(), flattened_metric.reset()
        for logits, target, _ in loader:
            row_metric.update(logits, target)
            flattened_metric.update(logits.reshape(-1, CLASS_COUNT), target.reshape(-1))
        check_confusion_matrix(row_metric, row_count), check_confusion_matrix(flattened_metric, row_count)


@pytest.mark.ranks(2, 3)
def test_fabric_loaders(world_size):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=world_size, strategy="ddp")
    fabric.launch()
    for row_count, shuffle in product(DATASET_SIZES, (False, True)):
        check_drop_padding(fabric.setup_dataloaders(DataLoader(make_dataset(row_count), 4, shuffle)), row_count)
    check_drop_padding(fabric.setup_dataloaders(DataLoader(make_dataset(101), 4, sampler=range(25))), 25)
    for use_distributed_sampler in (True, False):
        loader = fabric.setup_dataloaders(create_unpadded_loader(25), use_distributed_sampler=use_distributed_sampler)
        check_unpadded_loader(loader, 25)


class StreamDataset(IterableDataset):
    def __init__(self, row_count):
        self.data = make_dataset(row_count)

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


@pytest.mark.ranks(2, 3)
def test_accelerate_loaders(world_size):
    from accelerate import Accelerator, DataLoaderConfiguration

    for split_batches, dispatch_batches, even_batches in ((0, 0, 1), (0, 0, 0), (1, 0, 1), (0, 1, 1), (1, 1, 1)):
        options = DataLoaderConfiguration(bool(split_batches), bool(dispatch_batches), bool(even_batches))
        accelerator = Accelerator(cpu=True, dataloader_config=options)
        assert accelerator.num_processes == world_size
        for row_count, shuffle in product((1, *DATASET_SIZES), (False, True)):
            check_drop_padding(accelerator.prepare(DataLoader(make_dataset(row_count), 6, shuffle)), row_count)
        check_drop_padding(accelerator.prepare(DataLoader(StreamDataset(25), 6)), 25)
        check_drop_padding(accelerator.prepare(DataLoader(make_dataset(37), 6, drop_last=True)), 36)
        if (
            dispatch_batches and not split_batches
        ):  # Accelerate drops the last step, whose one batch the ranks could not share.
            check_drop_padding(
                accelerator.prepare(DataLoader(make_dataset(5 * world_size + 6), 5, drop_last=True)), 5 * world_size
            )
        if even_batches:
            with pytest.raises(ValueError, match=r"skip_batches=1.*EvaluationBatchSampler"):
                make_token_metric().drop_padding(
                    accelerator.skip_first_batches(accelerator.prepare(DataLoader(StreamDataset(25), 6)), 1)
                )
        check_unpadded_loader(create_unpadded_loader(25), 25)
        with pytest.raises(RuntimeError, match=r"Do not pass this DataLoader to accelerator\.prepare"):
            next(iter(accelerator.prepare(create_unpadded_loader(25, 6))))

    accelerator, metric = Accelerator(cpu=True), sm.Binary()
    loader = accelerator.prepare(DataLoader(torch.tensor([0, 0, 0, 1, 1]), 2))
    metric.drop_padding(loader)
    for preds in loader:
        metric.update(preds, torch.ones_like(preds))
    assert (metric.compute().n, metric.compute().accuracy()) == (5, 0.4)

    gathered = sm.Multiclass(CLASS_COUNT)
    for logits, target, _ in accelerator.prepare(DataLoader(make_dataset(101), 4)):
        gathered.update(*accelerator.gather_for_metrics((logits[:, 0], target[:, 0])))
    with pytest.warns(UserWarning, match="sync=False"):
        gathered.compute()
    assert gathered.compute(sync=False).n == 101


@pytest.mark.ranks(2, 3)
def test_unsupported_loaders_are_rejected():
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    loader, unordered = accelerator.prepare(DataLoader(make_dataset(25), 4)), {"num_workers": 2, "in_order": False}
    for unsupported, reason in (
        (DataLoader(range(25), 4, sampler=DistributedSampler(range(25)), **unordered), "in_order=False"),
        (accelerator.prepare(DataLoader(range(25), 4, **unordered)), "in_order=False"),
        (accelerator.prepare(DataLoader(StreamDataset(24), 4, num_workers=2)), "2 workers pads"),
        (accelerator.skip_first_batches(loader, 1), "skip_batches=1"),
    ):
        with pytest.raises(ValueError, match=f"{reason}.*EvaluationBatchSampler"):
            make_token_metric().drop_padding(unsupported)
    assert find_shard_layout(DataLoader(range(24), 4, sampler=DistributedSampler(range(24)), **unordered)) is None

    metric, resumed = make_token_metric(), make_token_metric()  # as the error for skip_batches advises
    metric.drop_padding(loader)
    metric.update(*next(iter(loader))[:2])
    resumed.load_state_dict(metric.state_dict())
    resumed.drop_padding(loader)
    for logits, target, _ in accelerator.skip_first_batches(loader, 1):
        resumed.update(logits, target)
    check_confusion_matrix(resumed, 25)


class IdentityModel(torch.nn.Linear):
    def forward(self, logits, labels):
        return {"loss": logits.mean(), "logits": logits}


@pytest.mark.ranks(2, 3)
def test_hugging_face_trainer(world_size, tmp_path):
    import transformers

    for row_count, options in product(
        DATASET_SIZES, ({}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False})
    ):
        metrics, data = (
            ComputeMetrics(sm.Multiclass(CLASS_COUNT)),
            [{"logits": logits, "labels": target} for logits, target, _ in make_dataset(row_count)],
        )
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_eval_batch_size=4, use_cpu=True, report_to=[], disable_tqdm=True, **options
        )
        assert arguments.world_size == world_size
        transformers.Trainer(IdentityModel(1, 1), arguments, compute_metrics=metrics).evaluate(data)
        expected = confusion_matrix(TARGET[:row_count].flatten(), LOGITS[:row_count].argmax(-1).flatten())
        np.testing.assert_array_equal(metrics.result.confusion_matrix(), expected)


@pytest.mark.ranks(2, 3)
def test_hugging_face_trainer_with_iterable_dataset(tmp_path):
    import transformers

    for (row_count, dispatch_batches), batch_eval_metrics in product(
        ((21, True), (21, False), (24, False)), (False, True)
    ):
        metrics, stream = ComputeMetrics(sm.Multiclass(CLASS_COUNT)), StreamDataset(row_count)
        stream.data = [{"logits": logits, "labels": target} for logits, target, _ in stream.data]
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_eval_batch_size=4, use_cpu=True, report_to=[], disable_tqdm=True,
            batch_eval_metrics=batch_eval_metrics, accelerator_config={"dispatch_batches": dispatch_batches},
        )  # fmt: skip
        is_padded = row_count == 21 and not dispatch_batches
        with pytest.warns(UserWarning, match="got 24 rows.*dispatch_batches=False") if is_padded else nullcontext():
            transformers.Trainer(IdentityModel(1, 1), arguments, compute_metrics=metrics).evaluate(stream)
        assert metrics.result.n == TOKEN_COUNT * (24 if is_padded else row_count)
