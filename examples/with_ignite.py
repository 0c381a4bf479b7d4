"""Ignite: attach any accumulator to an evaluator."""

import torch
from digits import load_datasets, make_model
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from torch.utils.data import DataLoader

import streammetrics as sm
from streammetrics.integrations.ignite import IgniteMetric

train, validation = load_datasets()
model = make_model()
trainer = create_supervised_trainer(model, torch.optim.Adam(model.parameters(), 1e-2), torch.nn.CrossEntropyLoss())
evaluator = create_supervised_evaluator(model, {"scores": IgniteMetric(sm.Multiclass(10))})


@trainer.on(Events.EPOCH_COMPLETED)
def run_validation():
    print(f"epoch {trainer.state.epoch}: F1 {evaluator.run(DataLoader(validation, 128)).metrics['f1']:.4f}")


trainer.run(DataLoader(train, 32, shuffle=True), max_epochs=3)
