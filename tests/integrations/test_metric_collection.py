"""`AsMetricCollection` under Lightning."""

import copy
import importlib
import os
import pickle
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

import streammetrics as sm
from streammetrics.integrations.lightning import AsMetricCollection
from tests.helpers import assert_close
from tests.kinds import LABELS, SCORES


@pytest.mark.ranks(2)
def test_two_head_example_matches_sklearn(rank):
    from examples import multi_task_lightning as example

    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = example.train_model()
    messages = " ".join(str(warning.message) for warning in caught)
    assert not any(word in messages for word in ("sync_dist", "even out", "same counts", "compute", "Metric"))
    assert 1 < trainer.current_epoch < 30 and trainer.early_stopping_callback.stopped_epoch

    model, expected = trainer.lightning_module, {}
    for prefix, dataset in zip(("clean/", "noisy/"), example.load_datasets()[1:], strict=True):
        _, digits, is_odd = dataset.tensors
        digit_logits, odd_logits, losses = (output.detach() for output in model(*dataset.tensors))
        expected[f"{prefix}digit/accuracy"] = accuracy_score(digits, digit_logits.argmax(1))
        expected[f"{prefix}digit/f1"] = f1_score(digits, digit_logits.argmax(1), average="macro")
        expected[f"{prefix}odd/auroc"], expected[f"{prefix}loss"] = roc_auc_score(is_odd, odd_logits), losses.mean()
    assert trainer.callback_metrics.keys() == expected.keys()
    assert_close([trainer.callback_metrics[key] for key in expected], list(expected.values()), 1e-6)

    model.val[0].update(digit=(digit_logits[rank::2], digits[rank::2]), odd=(odd_logits[rank::2], is_odd[rank::2]))
    for _ in range(2):
        first_number = dist.group.WORLD._get_sequence_number_for_group()
        assert len([metric.compute() for _, metric in model.val[0].items()]) == 4
        assert 1 <= dist.group.WORLD._get_sequence_number_for_group() - first_number <= 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("package_name", ["lightning", "pytorch_lightning"])
def test_logging_resets_and_drives_checkpoints(package_name, tmp_path):
    package = importlib.import_module("lightning.pytorch" if package_name == "lightning" else package_name)
    wrap = importlib.import_module(f"streammetrics.integrations.{package_name}").AsMetricCollection

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.row_counts = torch.nn.Parameter(torch.zeros(1)), []
            self.val = wrap(sm.Collection({"class": sm.Multiclass(5), "loss": sm.Mean()}), prefix="val/")
            self.train_scores = wrap(sm.Multiclass(5), "train/", ["accuracy"])

        def training_step(self, batch, index):
            self.train_scores(*batch)
            self.log_dict(self.train_scores, on_step=True, on_epoch=True)
            return self.weight.sum()

        def validation_step(self, batch, index):
            self.val.update(*batch, loss=[0.0, 2, 1, 3][self.current_epoch + 1])
            self.log_dict(self.val)

        def on_validation_epoch_end(self):
            self.row_counts.append(self.val.result()["class"].n)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, loader = Model(), DataLoader(TensorDataset(SCORES[:, 0], LABELS[:, 0]), 40)
    best = package.callbacks.ModelCheckpoint(tmp_path, monitor="val/loss")
    trainer = package.Trainer(
        max_epochs=3, callbacks=[best], logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    trainer.fit(model, loader, loader)
    assert model.row_counts == [80, 200, 200, 200] and best.best_model_score == 1
    is_correct = (SCORES[:, 0].argmax(1) == LABELS[:, 0]).float()
    logged = [
        trainer.callback_metrics[key] for key in ("val/class/accuracy", "train/accuracy_epoch", "train/accuracy_step")
    ]
    assert_close(logged, [is_correct.mean(), is_correct.mean(), is_correct[-40:].mean()], 1e-6)


def test_copies_have_their_own_counts():
    original = AsMetricCollection(sm.Binary(), scores=iter(["recall"]))
    original.update([1, 0], [1, 1])
    for clone in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        clone.update([1, 1], [1, 1])
        assert [(key, metric.compute()) for key, metric in clone.items()] == [("recall", 0.75)]
    assert original.compute() == {"recall": 0.5}
    with pytest.raises(ValueError, match="named 'jaccard'"):
        AsMetricCollection(sm.Binary(), scores=["iou"])


@pytest.mark.filterwarnings("ignore")
def test_one_instance_is_not_logged_for_two_loaders():
    class PoolingModel(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.val = AsMetricCollection(sm.Binary(), scores=["recall"])

        def validation_step(self, batch, index, dataloader_idx):
            self.val.update(batch, torch.ones_like(batch))

        def on_validation_epoch_end(self):
            self.log_dict(self.val)

    class MixingModel(PoolingModel):
        def on_validation_batch_end(self, *arguments):
            self.log_dict(self.val)

    trainer = lightning.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    loaders = [DataLoader([1, 1]), DataLoader([0, 0])]
    trainer.validate(PoolingModel(), loaders, verbose=False)
    assert trainer.callback_metrics["recall"] == 0.5
    with pytest.raises(ValueError, match="dataloader_idx 0 and 1"):
        trainer.validate(MixingModel(), loaders, verbose=False)
