"""Lightning's default callback. One process simulates rank 1 of 2, whose epoch ends with a padding row."""

import pickle
import re
import warnings
from collections import Counter
from types import SimpleNamespace

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import streammetrics as sm
from streammetrics import compat
from streammetrics.integrations import pytorch_lightning as for_pytorch_lightning
from streammetrics.integrations.lightning import AsMetric, DropPadding
from tests.helpers import run_python

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error:.*even out the ranks")]
TOKEN_COUNT = 5


def make_loader(row_count, batch_size=4):
    """Return rank 1's loader of (row index, tags, mask), over `row_count` rows."""
    generator = torch.Generator().manual_seed(row_count)
    tags = torch.randint(2, 6, (row_count, TOKEN_COUNT), generator=generator)
    mask = torch.arange(TOKEN_COUNT) <= torch.randint(TOKEN_COUNT, (row_count, 1), generator=generator)
    data = TensorDataset(torch.arange(row_count), tags, mask)
    return DataLoader(data, batch_size, sampler=DistributedSampler(data, 2, 1, shuffle=False))


def run_validation(run_step, loaders, package=lightning, hooks=None, metrics=None, **arguments):
    """Call `run_step(module.metric, batch)` for each batch under a Trainer, and return the module."""

    class Model(package.LightningModule):
        def validation_step(self, batch, index, dataloader_idx=0):
            run_step(self.metric, batch)

    for name, hook in (hooks or {}).items():
        setattr(Model, name, hook)
    model = Model()
    model.metric = sm.Multiclass(100) if metrics is None else metrics
    trainer_options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    package.Trainer(**trainer_options, **arguments).validate(model, loaders, verbose=False)
    return model


def update_with_row_ids(metric, batch):
    metric.update(batch[0], batch[0])


def get_counted_rows(metric):
    support = metric.compute().support
    return [row for row, count in enumerate(support) for _ in range(count)]


def get_unpadded_rows(row_count):
    return list(range(1, row_count, 2))


def test_callback_is_enabled_by_default_and_can_be_disabled(monkeypatch):
    for package, callback in ((lightning, DropPadding), (pytorch_lightning, for_pytorch_lightning.DropPadding)):
        for callbacks, padding_rows in (([], []), ([callback()], []), ([callback(enabled=False)], [0])):
            for _ in range(2):  # Lightning adds its default to the user's own list, so the second has two.
                assert get_counted_rows(
                    run_validation(update_with_row_ids, make_loader(15), package, callbacks=callbacks).metric
                ) == padding_rows + get_unpadded_rows(15)
        pickle.dumps(package.Trainer(logger=False))  # as when processes are spawned
    monkeypatch.setenv("STREAMMETRICS_DROP_PADDING", "0")
    assert get_counted_rows(run_validation(update_with_row_ids, make_loader(15)).metric) == [0, *get_unpadded_rows(15)]


@pytest.mark.slow
def test_lightning_callback_does_not_import_pytorch_lightning():
    script = "import sys, lightning; print(lightning.Trainer(logger=False).callbacks, *sys.modules)"
    output = run_python("-c", script)
    assert "DropPadding" in output and not {"pytorch_lightning", "numba", "streammetrics.compat"} & set(output.split())


@pytest.mark.slow
def test_trainer_and_compat_tolerate_renamed_private_names():
    assert "checked" in run_python("-m", "tests.compat.renamed_internals")


def test_metrics_are_found_in_nested_containers():
    def run_step(metrics, batch):
        metrics.late = getattr(metrics, "late", None) or sm.Multiclass(100)
        for metric in (metrics.deep[0]["a"], metrics.late, metrics.wrapped, metrics.logged, metrics.nested["a"]["b"]):
            update_with_row_ids(metric, batch)
        metrics.called(batch[0], batch[0])

    metrics = SimpleNamespace(
        deep=({"a": sm.Window(sm.Multiclass(100), 9)},),
        wrapped=torchmetrics.ClasswiseWrapper(compat.MulticlassRecall(100, average=None)),
        logged=AsMetric(sm.Multiclass(100), lambda result: result.n),
        called=AsMetric(sm.Multiclass(100), lambda result: result.n),
        nested=sm.Collection({"a": sm.Collection({"b": sm.Multiclass(100)})}),
    )
    metrics.cycle = metrics
    run_validation(run_step, make_loader(33), metrics=metrics)
    assert (
        get_counted_rows(metrics.deep[0]["a"])
        == get_counted_rows(metrics.late)
        == get_counted_rows(metrics.nested["a"]["b"])
        == get_unpadded_rows(33)
    )
    assert metrics.logged.compute() == metrics.called.compute() == sum(metrics.wrapped.compute().values()) == 16


def test_updates_from_any_hook():
    class MetricCallback(lightning.Callback):
        def __init__(self):
            self.early, self.late = sm.Multiclass(100), sm.Multiclass(100)

        def on_validation_batch_start(self, trainer, module, batch, index):
            update_with_row_ids(self.early, batch)

        def on_validation_batch_end(self, trainer, module, outputs, batch, index):
            update_with_row_ids(self.late, batch)

    def update_at_epoch_end(module):
        update_with_row_ids(module.metric["joined"], [torch.cat([batch[0] for batch in batches])])
        module.metric["epochs"].update(0.5)

    batches, callback = [], MetricCallback()
    metrics = {name: sm.Multiclass(100) for name in ("last", "joined")} | {"epochs": sm.Mean()}
    hooks = {
        "on_validation_batch_end": lambda module, outputs, batch, index: update_with_row_ids(
            module.metric["last"], batch
        ),
        "on_validation_epoch_end": update_at_epoch_end,
    }
    model = run_validation(
        lambda _, batch: batches.append(batch), make_loader(23), hooks=hooks, metrics=metrics, callbacks=[callback]
    )
    for metric in (callback.early, callback.late, metrics["last"], metrics["joined"]):
        assert get_counted_rows(metric) == get_unpadded_rows(23)
    assert metrics["epochs"].compute().n == 1 and model.trainer.callbacks[0] is callback


def test_updates_outside_the_batch_hooks_warn():
    def replay_batches(module):
        for batch in batches:
            update_with_row_ids(module.metric["replayed"], batch)

    def update_after_transfer(module, batch, dataloader_idx):
        update_with_row_ids(module.metric["early"], batch)
        return batch

    batches, metrics = [], {name: sm.Multiclass(100) for name in ("replayed", "early")}
    hooks = {"on_validation_epoch_end": replay_batches, "on_after_batch_transfer": update_after_transfer}
    with pytest.warns(UserWarning, match="may have counted rows.*EvaluationBatchSampler") as caught:
        run_validation(lambda _, batch: batches.append(batch), make_loader(23), hooks=hooks, metrics=metrics)
    assert any("'early'" in str(warning.message) for warning in caught)
    assert get_counted_rows(metrics["replayed"]) == get_unpadded_rows(23) and get_counted_rows(metrics["early"]) == [
        0,
        *get_unpadded_rows(23),
    ]


def select_rows(ids, labels, index):
    return ids[index], labels[index]


# Each takes the rows' and tokens' IDs, labels and tags. The predictions are IDs, which show what was counted.
ORDERED_UPDATES = {
    "whole": lambda ids, labels, token_ids, tags: (ids + 0, labels),
    "cast": lambda ids, labels, token_ids, tags: (ids + 0, labels.int()),
    "column": lambda ids, labels, token_ids, tags: (ids + 0, tags[:, 1]),
    "flattened": lambda ids, labels, token_ids, tags: (token_ids.view(-1) + 0, tags.view(-1)),
    "shifted": lambda ids, labels, token_ids, tags: (token_ids[:, :-1].reshape(-1), tags[:, 1:].reshape(-1)),
}
OTHER_UPDATES = {
    "reversed": lambda ids, labels, token_ids, tags: (ids.flip(0), labels.flip(0)),
    "sorted by label": lambda ids, labels, token_ids, tags: select_rows(ids, labels, labels.argsort(stable=True)),
    "sorted by tag": lambda ids, labels, token_ids, tags: select_rows(ids, labels, tags[:, 0].argsort()),
    "sorted and derived": lambda ids, labels, token_ids, tags: select_rows(ids, 1 - labels, ids.argsort()),
    "sorted by ID": lambda ids, labels, token_ids, tags: select_rows(ids, labels, ids.argsort()),
    "masked rows": lambda ids, labels, token_ids, tags: select_rows(ids, labels, tags[:, 0] > 0),
    "masked tokens": lambda ids, labels, token_ids, tags: select_rows(token_ids, tags, tags > 0),
    "strided": lambda ids, labels, token_ids, tags: (token_ids.view(-1)[1::7], tags.view(-1)[1::7]),
    "time-major": lambda ids, labels, token_ids, tags: (token_ids.T.reshape(-1), tags.T.reshape(-1)),
    "transposed": lambda ids, labels, token_ids, tags: (token_ids.T, tags.T),
    "gathered": lambda ids, labels, token_ids, tags: (torch.cat([ids * 0 + 999, ids]), labels.repeat(2)),
    "unrelated": lambda ids, labels, token_ids, tags: (ids * 0 + 999, torch.randint(2, labels.shape)),
}


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(24)])
def test_unpadded_rows_are_kept_and_counted_padding_warns(seed):
    torch.manual_seed(seed)
    row_count, batch_size = 2 * int(torch.randint(1, 8, ()) if seed % 3 else 70 + seed) + 1, [1, 2, 4, 5][seed % 4]
    ids = torch.arange(row_count)
    token_ids = ids[:, None] * TOKEN_COUNT + torch.arange(TOKEN_COUNT)
    data = TensorDataset(ids, torch.randint(2, (row_count,)), token_ids, torch.randint(3, (row_count, TOKEN_COUNT)))
    updates = ORDERED_UPDATES | OTHER_UPDATES
    submitted = {name: Counter() for name in updates}

    def run_step(metrics, batch):
        for name, update in updates.items():
            preds, target = update(*batch)
            metrics[name].update(preds, target)
            submitted[name].update(preds.flatten().tolist())

    metrics = {name: sm.Multiclass(1000, one_hot=False) for name in updates}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_validation(
            run_step,
            DataLoader(data, batch_size, sampler=DistributedSampler(data, 2, 1, shuffle=False)),
            metrics=metrics,
        )
    for name, metric in metrics.items():
        result = metric.compute()
        counted = Counter({value: count for value, count in enumerate(result.tp + result.fp) if count})
        padding_ids = (
            range(TOKEN_COUNT)
            if name in {"flattened", "shifted", "masked tokens", "strided", "time-major", "transposed"}
            else [0]
        )
        expected = Counter({value: count for value, count in submitted[name].items() if value not in padding_ids})
        has_warning = any(f"[{name!r}] may have counted" in str(warning.message) for warning in caught)
        assert counted == expected or (has_warning and counted == submitted[name]), name
        is_copy_with_few_labels = name in {"cast", "shifted"} and row_count < 100
        assert not has_warning or name in OTHER_UPDATES or is_copy_with_few_labels, name


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_flattened_and_shifted_rows_and_their_losses_are_exact(batch_size):
    def run_step(metrics, batch):
        rows, tags, _ = batch
        metrics["flat"].update(tags.view(-1), tags.view(-1))
        shifted = tags[:, 1:].reshape(-1)
        metrics["shifted"].update(shifted, shifted, loss=shifted * 0.5)
        metrics["rows"].update(rows, rows, loss=rows * 0.5)

    for row_count in (23, 25, 29):
        collections = {
            name: sm.Collection({"class": sm.Multiclass(100), "loss": sm.Mean()}) for name in ("shifted", "rows")
        }
        run_validation(
            run_step,
            data := make_loader(row_count, batch_size),
            metrics=(metrics := collections | {"flat": sm.Multiclass(100)}),
        )
        rows, tags, _ = data.dataset[get_unpadded_rows(row_count)]
        assert get_counted_rows(metrics["flat"]) == sorted(tags.flatten().tolist())
        for name, target in (("shifted", tags[:, 1:].flatten()), ("rows", rows)):
            assert get_counted_rows(metrics[name]["class"]) == sorted(target.tolist())
            assert metrics[name].compute()["loss"].mean() == pytest.approx(target.double().mean() / 2)


@pytest.mark.parametrize("select_losses", [lambda losses: losses.mean(), lambda losses: losses.repeat(2)])
def test_unmatched_loss_warns_while_classifier_is_exact(select_losses):
    collection = sm.Collection({"class": sm.Multiclass(100), "loss": sm.Mean()})
    with pytest.warns(UserWarning, match=re.escape("Model.metric['loss'] may have")):
        run_validation(
            lambda metrics, batch: metrics.update(batch[0], batch[0], loss=select_losses(batch[0] * 0.5)),
            make_loader(15),
            metrics=collection,
        )
    assert (
        get_counted_rows(collection["class"]) == get_unpadded_rows(15)
        and collection["loss"].compute().mean() == sum(get_unpadded_rows(15)) / 16
    )


def test_checkpoint_gains_a_key_only_for_accumulators(tmp_path):
    keys = []
    for metrics in ("no metric", compat.BinaryAccuracy(), sm.Binary()):
        run_validation(lambda metric, batch: None, make_loader(4), metrics=metrics).trainer.save_checkpoint(
            tmp_path / "model.ckpt"
        )
        keys.append(torch.load(tmp_path / "model.ckpt", weights_only=True).keys())
    assert keys[0] == keys[1] == keys[2] - {"streammetrics"} != keys[2]


def test_masked_losses_matching_batch_size_keep_unpadded_rows():
    sizes = iter([3, 4])
    with pytest.warns(UserWarning, match="may have counted rows"):
        loss = run_validation(
            lambda mean, batch: mean.update(torch.ones(next(sizes))), make_loader(15), metrics=sm.Mean()
        ).metric
    assert loss.compute().n == 7


def test_scalar_batch_loss_warns_about_padding():
    metrics = {"loss": sm.Mean(), "f1": compat.BinaryF1Score()}
    with pytest.warns(UserWarning, match=re.escape("Model.metric['loss'] may have")) as caught:
        run_validation(lambda metrics, batch: metrics["loss"].update(0.5, weight=4), make_loader(15), metrics=metrics)
    assert not any("f1" in str(warning.message) for warning in caught)


def test_several_loaders_and_limits():
    assert get_counted_rows(
        run_validation(update_with_row_ids, [make_loader(7), make_loader(8), make_loader(9)]).metric
    ) == sorted(get_unpadded_rows(7) + get_unpadded_rows(8) + get_unpadded_rows(9))
    for limit, row_count in ((1, 8), (2, 16), (3, 23), (0.7, 16)):
        assert get_counted_rows(
            run_validation(update_with_row_ids, make_loader(23), limit_val_batches=limit).metric
        ) == get_unpadded_rows(row_count)


@pytest.mark.parametrize(
    ("mode", "short_size", "long_size"),
    [("max_size", 7, 8), ("max_size", 7, 19), ("min_size", 7, 19), ("max_size_cycle", 7, 15)],
)
def test_combined_loaders(mode, short_size, long_size):
    def run_step(metrics, batch):
        for metric, sub_batch in zip(metrics, (batch["short"], batch["long"][0]), strict=True):
            if sub_batch is not None:
                update_with_row_ids(metric, sub_batch)

    combined = CombinedLoader({"short": make_loader(short_size), "long": [make_loader(long_size)]}, mode)
    first, second = run_validation(run_step, combined, metrics=[sm.Multiclass(100), sm.Multiclass(100)]).metric
    assert get_counted_rows(first) == sorted(get_unpadded_rows(short_size) * (2 if mode == "max_size_cycle" else 1))
    assert get_counted_rows(second) == get_unpadded_rows(8 if mode == "min_size" else long_size)


def test_metric_created_at_epoch_start_is_found():
    hooks = {"on_validation_epoch_start": lambda module: setattr(module, "metric", sm.Multiclass(100))}
    for row_count in (3, 15):
        assert get_counted_rows(
            run_validation(update_with_row_ids, make_loader(row_count), hooks=hooks, metrics="none yet").metric
        ) == get_unpadded_rows(row_count)


def test_metric_that_is_reset_in_every_step():
    def run_step(metric, batch):
        metric.reset()
        update_with_row_ids(metric, batch)

    assert get_counted_rows(run_validation(run_step, make_loader(31)).metric) == [25, 27, 29]


def test_failed_evaluation_clears_padding_state():
    def run_step(metric, batch):
        if batch[0][-1] == 0:
            raise RuntimeError("in the last batch")

    with pytest.raises(RuntimeError, match="in the last batch"):
        run_validation(run_step, make_loader(15), metrics=(metric := sm.Multiclass(100)))
    update_with_row_ids(metric, list(make_loader(15))[-1])
    assert get_counted_rows(metric) == [0, 9, 11, 13]


def test_explicit_drop_padding_and_callback_drop_padding_once():
    (metric := sm.Multiclass(100)).drop_padding(data := make_loader(15))
    assert get_counted_rows(run_validation(update_with_row_ids, data, metrics=metric).metric) == get_unpadded_rows(15)


def test_step_with_dataloader_iter_warns():
    hooks = {
        "validation_step": lambda module, dataloader_iter: update_with_row_ids(module.metric, next(dataloader_iter)[0])
    }
    with pytest.warns(UserWarning, match=r"Model\.metric may count rows.*dataloader_iter"):
        run_validation(None, make_loader(15), hooks=hooks)
    run_validation(None, make_loader(15), hooks=hooks, metrics=torchmetrics.Accuracy("multiclass", num_classes=100))


def make_token_loss_loader():
    """Each token's loss is its row's number. The last batch has as many labelled tokens as one shifted by a token."""
    losses, labels = torch.arange(7.0)[:, None].repeat(1, 4), torch.zeros(7, 4, dtype=torch.long)
    labels[0, 1:], labels[1, 3:] = -100, -100
    data = TensorDataset(losses, labels)
    return DataLoader(data, 4, sampler=DistributedSampler(data, 2, 1, shuffle=False))


@pytest.mark.parametrize(
    "select_losses",
    [
        lambda losses, labels: losses[labels != -100],
        lambda losses, labels: losses.T,
        lambda losses, labels: losses.sum(1).sort().values,
    ],
)
def test_misaligned_losses_keep_unpadded_rows(select_losses):
    with pytest.warns(UserWarning, match="may have counted rows"):
        loss = run_validation(
            lambda mean, batch: mean.update(select_losses(*batch)), data := make_token_loss_loader(), metrics=sm.Mean()
        ).metric
    assert loss.compute().n == select_losses(*next(iter(data))).numel()


def test_rank_without_padding_also_warns_about_unverified_rows():
    data = make_loader(15).dataset
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0, shuffle=False))
    assert get_counted_rows(run_validation(update_with_row_ids, loader).metric) == list(range(0, 15, 2))
    with pytest.warns(UserWarning, match="could not be verified.*own target tensor"):
        run_validation(lambda metric, batch: update_with_row_ids(metric, [batch[0].flip(0)]), loader)
