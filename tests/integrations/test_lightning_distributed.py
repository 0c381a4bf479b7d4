"""Checkpoints and meshes under Lightning's default callbacks, on gloo processes."""

import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import streammetrics as sm
from streammetrics import compat
from tests.helpers import assert_close
from tests.kinds import LABELS, SCORES

STEP_COUNT, BATCH_SIZE = 8, 4


def create_trainer(**arguments):
    world_size = dist.get_world_size()
    defaults = {"accelerator": "cpu", "devices": world_size, "strategy": "ddp", "max_epochs": 1, "logger": False}
    return lightning.Trainer(**defaults | arguments, enable_progress_bar=False, enable_model_summary=False)


class CountingModule(lightning.LightningModule):
    """Rank 0 is always right, and the others always wrong."""

    def __init__(self, failing_step=None):
        super().__init__()
        self.weight, self.failing_step = torch.nn.Parameter(torch.zeros(1)), failing_step
        self.native = {"train": sm.Collection({"class": sm.Binary(), "curves": sm.BinaryCurves()})}
        self.persistent, self.transient = compat.BinaryStatScores(), compat.BinaryStatScores()
        self.persistent.persistent(True)
        self.last_rank_only = sm.Mean() if dist.get_rank() == dist.get_world_size() - 1 else None

    def training_step(self, batch, index):
        if self.global_step == self.failing_step:
            raise RuntimeError("preempted")
        preds, target = torch.full((BATCH_SIZE,), float(self.global_rank == 0)), torch.ones(BATCH_SIZE)
        for metric in (self.native["train"], self.persistent, self.transient):
            metric.update(preds, target)
        if self.last_rank_only:
            self.last_rank_only.update(target)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(range(STEP_COUNT * dist.get_world_size()))


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:The counts of last_rank_only are not restored")  # on the ranks without it
def test_default_callbacks_resume_mid_epoch(world_size, tmp_path):
    row_count = STEP_COUNT * BATCH_SIZE
    checkpoint_callbacks = [
        ModelCheckpoint(tmp_path, "periodic", every_n_train_steps=3),
        OnExceptionCheckpoint(tmp_path, "failed"),
    ]
    with pytest.raises(RuntimeError, match="preempted"):
        create_trainer(callbacks=checkpoint_callbacks).fit(CountingModule(failing_step=5))
    for name, saved_step_count in (("periodic", 3), ("failed", 5)):
        path, module = tmp_path / f"{name}.ckpt", CountingModule()
        checkpoint = torch.load(path, weights_only=True)
        assert sorted(checkpoint["streammetrics"]) == [
            "last_rank_only",
            "native['train']",
            "persistent.accumulators[0]",
        ]
        assert (
            CountingModule.load_from_checkpoint(path).persistent.compute()[-1]
            == saved_step_count * BATCH_SIZE * world_size
        )
        create_trainer(enable_checkpointing=False, max_steps=STEP_COUNT).fit(module, ckpt_path=path)
        result = module.native["train"].compute()
        assert (result["class"].n, result["curves"].n, result["class"].recall()) == (
            *[row_count * world_size] * 2,
            1 / world_size,
        )
        assert module.persistent.compute().tolist() == [
            row_count,
            0,
            0,
            row_count * (world_size - 1),
            row_count * world_size,
        ]
        assert not module.last_rank_only or module.last_rank_only.compute(sync=False).n == row_count


class TensorParallelModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 5))
        self.train_counts = compat.MulticlassStatScores(5, average="micro")
        self.train_counts.persistent(True)
        self.val, self.constant = sm.Multiclass(5), sm.Binary()

    def configure_model(self):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, index):
        self.train_counts.update(*batch)
        return self.net(batch[0]).sum()

    def validation_step(self, batch, index):
        self.val.update(*batch[:2])
        self.constant.update(batch[2], batch[2])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.ranks(4)
def test_model_parallel_strategy(tmp_path):
    def make_trainer(is_sharded, **arguments):
        strategy = ModelParallelStrategy(2, 2, save_distributed_checkpoint=is_sharded)
        return create_trainer(strategy=strategy, enable_checkpointing=False, **arguments)

    module, expected = TensorParallelModule(), sm.Multiclass(5)
    expected.update(SCORES[:101, 0], LABELS[:101, 0])
    loader = DataLoader(TensorDataset(SCORES[:101, 0], LABELS[:101, 0], torch.ones(101)), 8)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(even out the ranks|exactly the same counts)")
        make_trainer(True).validate(module, loader, verbose=False)
        assert_close(module.val.compute().confusion_matrix(), expected.compute(sync=False).confusion_matrix())
        assert module.constant.compute().n == 101

    loader = DataLoader(TensorDataset(SCORES[:48, 0], LABELS[:48, 0]), 8)
    for is_sharded in (False, True):
        trainer, resumed = make_trainer(is_sharded, limit_val_batches=0), TensorParallelModule()
        trainer.fit(TensorParallelModule(), loader)
        trainer.save_checkpoint(path := tmp_path / f"sharded-{is_sharded}.ckpt")
        make_trainer(is_sharded, limit_val_batches=0, max_epochs=2).fit(resumed, loader, ckpt_path=path)
        assert resumed.train_counts.compute()[-1] == 2 * 48
