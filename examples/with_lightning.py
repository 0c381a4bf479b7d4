"""Lightning: torchmetrics' names, any accumulator as a metric, and exact validation on any number of ranks."""

import lightning
import torch
from digits import load_datasets, make_model
from torch.utils.data import DataLoader

import streammetrics as sm
from streammetrics.compat import MulticlassF1Score
from streammetrics.integrations.lightning import AsMetric


class DigitClassifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = make_model()
        self.f1 = MulticlassF1Score(num_classes=10)
        self.loops_recall = AsMetric(sm.Multiclass(10), lambda result: result.recall(labels=[0, 6, 8, 9]))

    def training_step(self, batch, batch_index):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch, batch_index):
        logits = self.network(batch[0])
        self.f1.update(logits, batch[1])
        self.loops_recall.update(logits, batch[1])
        self.log_dict({"val_f1": self.f1, "val_loops_recall": self.loops_recall}, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


train, validation = load_datasets()
trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
validation_loader = DataLoader(validation, batch_sampler=sm.EvaluationBatchSampler(validation, 128))  # no padding
trainer.fit(DigitClassifier(), DataLoader(train, 32, shuffle=True), validation_loader)
print(trainer.callback_metrics)
