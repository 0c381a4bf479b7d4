"""Values that Lightning logs, monitors and saves during training match scikit-learn."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.metrics import f1_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

import streammetrics as sm
from streammetrics import compat
from streammetrics.integrations.lightning import AsMetric
from tests.helpers import assert_close

GENERATOR = torch.Generator().manual_seed(0)
FEATURES = torch.randn(101, 4, generator=GENERATOR)
TARGET = (FEATURES[:, :3] + torch.randn(101, 3, generator=GENERATOR)).argmax(1)


def make_loader(row_count):
    return DataLoader(TensorDataset(FEATURES[:row_count], TARGET[:row_count]), batch_size=8)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.nested_metrics, self.row_counts = torch.nn.Linear(4, 3), {"val": [sm.Multiclass(3)]}, []
        self.train_f1, self.f1 = compat.MulticlassF1Score(3), compat.MulticlassF1Score(3)
        self.test_f1 = torch.nn.ModuleList(compat.MulticlassF1Score(3) for _ in range(2))
        self.auroc = AsMetric(sm.MulticlassCurves(3, scores="logits"), sm.CurvesResult.auroc)
        self.lifetime = compat.MulticlassStatScores(3, average="micro")
        self.lifetime.persistent(True)

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        self.train_f1(logits, batch[1])
        self.lifetime.update(logits, batch[1])
        self.log("train_f1", self.train_f1, on_step=True, on_epoch=True)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch, index):
        for metric in (self.f1, self.auroc, self.nested_metrics["val"][0]):
            metric.update(self.net(batch[0]), batch[1])
        self.log_dict({"f1": self.f1, "auroc": self.auroc})

    def on_validation_epoch_end(self):
        self.row_counts.append(self.nested_metrics["val"][0].compute(reset=True).n)

    def test_step(self, batch, index, dataloader_idx):
        self.test_f1[dataloader_idx](self.net(batch[0]), batch[1])
        self.log("test_f1", self.test_f1[dataloader_idx])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)

    def compute_expected_f1(self, row_count):
        return f1_score(TARGET[:row_count], self.net(FEATURES[:row_count]).argmax(1), average="macro")


def check_training(world_size, directory):
    torch.manual_seed(0)
    model = Model()
    checkpoint_callback, early_stopping = (
        ModelCheckpoint(monitor="f1", mode="max"),
        EarlyStopping("f1", 1, patience=2, mode="max"),
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=world_size, max_epochs=9, default_root_dir=directory, logger=False,
        enable_progress_bar=False, callbacks=[checkpoint_callback, early_stopping],
    )  # fmt: skip
    assert_close(trainer.validate(model, make_loader(37))[0]["f1"], model.compute_expected_f1(37), 1e-6)
    trainer.fit(model, make_loader(100), make_loader(37))
    assert trainer.current_epoch == 3 and model.row_counts == [37, 16 * world_size, 37, 37, 37]
    assert_close(trainer.callback_metrics["f1"], model.compute_expected_f1(37), 1e-6)
    scores = model.net(FEATURES[:37]).detach().softmax(1)
    assert_close(trainer.callback_metrics["auroc"], roc_auc_score(TARGET[:37], scores, multi_class="ovr"), 1e-6)

    epoch_count = torch.load(checkpoint_callback.best_model_path)["epoch"] + 1
    logged = trainer.test(model, [make_loader(5), make_loader(101)], ckpt_path=checkpoint_callback.best_model_path)
    assert_close(checkpoint_callback.best_model_score, model.compute_expected_f1(37), 1e-6)
    for loader_index, row_count in enumerate((5, 101)):
        assert_close(
            logged[loader_index][f"test_f1/dataloader_idx_{loader_index}"], model.compute_expected_f1(row_count), 1e-6
        )
    assert model.lifetime.compute()[-1] == 100 * epoch_count


def test_training_in_one_process(tmp_path):
    check_training(1, tmp_path)


@pytest.mark.ranks(2)
def test_training_under_ddp(world_size, tmp_path):
    check_training(world_size, tmp_path)
