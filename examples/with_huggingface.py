"""Hugging Face's Trainer: entity F1 for a tiny tagger that learns synthetic sentences."""

import torch
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainingArguments

import streammetrics as sm
from streammetrics.integrations.huggingface import ComputeMetrics

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
torch.manual_seed(0)
sentences = [{"input_ids": ids, "labels": ids % len(TAGS)} for ids in torch.randint(50, (300, 12))]
config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, num_labels=len(TAGS))

metrics = ComputeMetrics(sm.Spans(TAGS))
trainer = Trainer(
    BertForTokenClassification(config),
    TrainingArguments("runs/tagger", learning_rate=1e-3, eval_strategy="epoch", save_strategy="no", report_to=[]),
    train_dataset=sentences[:200],
    eval_dataset=sentences[200:],
    compute_metrics=metrics,
)
trainer.train()
print(metrics.result)
