"""The real frameworks, with tiny models. Each logged value equals a reference on the whole set."""

import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Engine, create_supervised_evaluator
from seqeval.metrics import f1_score as span_f1
from sklearn.metrics import f1_score
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, DistributedSampler

import streammetrics as sm
from streammetrics.integrations.huggingface import ComputeMetrics
from streammetrics.integrations.ignite import IgniteMetric
from tests.helpers import ROOT, assert_close, run_python, to_tensor

TAGS = ["O", "B-x", "I-x"]


@pytest.mark.parametrize("batch_eval_metrics", [False, True])
@pytest.mark.parametrize("task", ["sequences", "tokens", "spans"])
def test_hugging_face(task, batch_eval_metrics, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    model_class = (
        transformers.BertForSequenceClassification if task == "sequences" else transformers.BertForTokenClassification
    )
    model = model_class(
        transformers.BertConfig(**sizes, num_labels=3, initializer_range=1.0, output_hidden_states=True)
    ).eval()
    ids = [torch.randint(20, (3 + i // 4,)) for i in range(23)]  # each batch of 4 has its own length
    labels = [
        token_ids[0] % 3 if task == "sequences" else torch.where(token_ids < 16, token_ids % 3, -100)
        for token_ids in ids
    ]
    metrics = ComputeMetrics(sm.Spans(TAGS) if task == "spans" else sm.Multiclass(3))
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=4, batch_eval_metrics=batch_eval_metrics, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": token_ids, "labels": target} for token_ids, target in zip(ids, labels, strict=True)]
    trainer = transformers.Trainer(model, arguments, eval_dataset=data, compute_metrics=metrics)
    targets = [target[target >= 0] for target in labels]
    predictions = [
        model(token_ids[None]).logits[0].argmax(-1)[target >= 0] for token_ids, target in zip(ids, labels, strict=True)
    ]
    if task == "spans":
        expected = span_f1(*([[TAGS[i] for i in row] for row in sequences] for sequences in (targets, predictions)))
    else:
        expected = f1_score(torch.cat(targets), torch.cat(predictions), average="macro")
    assert_close([trainer.evaluate()["eval_f1"] for _ in range(2)], [expected] * 2)
    assert 0 < metrics.result.f1() < 1


class IdentityModel(torch.nn.Module):
    """A model whose logits are its input. It fails on a NaN."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, logits, labels):
        if logits.isnan().any():
            raise RuntimeError("out of memory")
        return {"loss": logits.mean(), "logits": logits}


def make_trainer(metrics, output_directory, **arguments):
    import transformers

    arguments = transformers.TrainingArguments(
        output_directory, per_device_eval_batch_size=4, use_cpu=True, report_to=[], disable_tqdm=True, **arguments
    )
    return transformers.Trainer(IdentityModel(), arguments, compute_metrics=metrics)


def make_dataset(logits, labels):
    return [{"logits": row, "labels": label} for row, label in zip(logits, labels, strict=True)]


TRAINER_OPTIONS = [{}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}]


@pytest.mark.parametrize("options", TRAINER_OPTIONS)
def test_causal_language_model_needs_shift(options, tmp_path):
    tokens = torch.arange(60).view(10, 6)
    data = make_dataset(one_hot(tokens.roll(-1, 1), 1001).float(), tokens)
    for shift, accuracy in ((True, 1), (False, 0)):
        metrics = ComputeMetrics(sm.Multiclass(1001), shift=shift)
        assert make_trainer(metrics, tmp_path, **options).evaluate(data)["eval_accuracy"] == accuracy
        assert metrics.result.n == (50 if shift else 60)
    with pytest.raises(ValueError, match="shift=True if each predicts the next label"):
        make_trainer(ComputeMetrics(sm.Multiclass(1001)), tmp_path, **options).evaluate(data)


@pytest.mark.parametrize("options", TRAINER_OPTIONS)
def test_failed_evaluation_leaves_no_counts(options, tmp_path):
    logits, labels = torch.rand(10, 3), torch.arange(10) % 3
    trainer = make_trainer(metrics := ComputeMetrics(sm.Multiclass(3)), tmp_path, **options)
    for invalid_data in (
        make_dataset(logits.index_fill(0, to_tensor(9), torch.nan), labels),
        make_dataset(logits, labels.index_fill(0, to_tensor(9), 7)),
    ) * 2:
        with pytest.raises((RuntimeError, ValueError), match=r"out of memory|holds 7"):
            trainer.evaluate(invalid_data)
        trainer.evaluate(make_dataset(logits, labels))
        assert metrics.result.n == 10


@pytest.mark.parametrize("shape", [(10,), (10, 2), (10, 5)])
@pytest.mark.parametrize("as_one_hot", [False, True])
def test_two_logits_and_one_hot_labels_under_trainer(shape, as_one_hot, tmp_path):
    torch.manual_seed(0)
    for class_count, accumulator in ((2, sm.Binary(scores="logits")), (3, sm.Multiclass(3))):
        logits, labels = torch.randn(*shape, class_count), torch.randint(class_count, shape)
        data = make_dataset(logits, one_hot(labels).float() if as_one_hot else labels)
        trainer = make_trainer(ComputeMetrics(accumulator), tmp_path)
        trainer.data_collator = torch.utils.data.default_collate
        assert_close(trainer.evaluate(data)["eval_accuracy"], (logits.argmax(-1) == labels).double().mean())


@pytest.mark.parametrize("options", TRAINER_OPTIONS)
def test_collection_under_trainer(options, tmp_path):
    torch.manual_seed(0)
    logits, labels = torch.randn(10, 5, 3), torch.randint(3, (10, 5))
    members = {"tags": sm.Multiclass(3), "last": sm.Multiclass(3, class_dim=-1), "spans": sm.Spans(TAGS)}
    metrics = ComputeMetrics(sm.Collection(members | {"loss": sm.Mean()}))
    logged = make_trainer(metrics, tmp_path, include_for_metrics=["loss"], **options).evaluate(
        make_dataset(logits, labels)
    )
    for name in members:
        assert_close(logged[f"eval_{name}/accuracy"], (logits.argmax(-1) == labels).double().mean())
    assert_close(metrics.result["loss"].mean(), logits.mean(), 1e-6)
    with pytest.raises(ValueError, match="include_for_metrics"):
        make_trainer(metrics, tmp_path, **options).evaluate(make_dataset(logits, labels))


def test_ignite_with_score_name_collection_and_padded_loader():
    rows = [
        {"y_pred": to_tensor(score), "y": to_tensor(1), "loss": to_tensor(1 - score), "id": 0}
        for score in (0.25, 0.75, 0.0, 1.0, 0.5)
    ]
    loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 1, shuffle=False))
    engine, collection = Engine(lambda engine, batch: batch), sm.Collection({"class": sm.Binary(), "loss": sm.Mean()})
    IgniteMetric(sm.Binary()).attach(engine, "f1")
    IgniteMetric(sm.Mean(), output_transform=lambda output: output["loss"]).attach(engine, "all")
    metric = pickle.loads(pickle.dumps(IgniteMetric(collection)))
    metric.attach(engine, "val")
    metric.accumulator.drop_padding(loader)
    for _ in range(2):
        logged = engine.run(loader).metrics
        assert (logged["f1"], logged["class/f1"], logged["loss"], logged["val"]["loss"]) == (0.8, 1, 0.125, 0.125)
        assert_close(logged["all"]["mean"], 1 / 3)


@pytest.mark.slow
def test_accelerate_example(tmp_path):
    assert re.search(
        r"epoch 3: F1 0\.9\d+ on 450 rows", run_python(ROOT / "examples" / "with_accelerate.py", cwd=tmp_path)
    )


def test_ignite():
    torch.manual_seed(0)
    model, features, target = torch.nn.Linear(4, 3), torch.randn(37, 4), torch.randint(3, (37,))
    engine, accumulator = create_supervised_evaluator(model), sm.Multiclass(3)
    IgniteMetric(accumulator).attach(engine, "val")
    weighted = IgniteMetric(
        accumulator, lambda result: result.f1(), lambda output: (*output, {"weight": output[1] + 1})
    )
    weighted.attach(engine, "weighted_f1")
    for row_count in (20, 37):
        logged = engine.run(list(zip(features[:row_count].split(8), target[:row_count].split(8), strict=True))).metrics
    preds = model(features).argmax(1)
    assert_close(logged["f1"], f1_score(target, preds, average="macro"))
    assert_close(
        logged["weighted_f1"], f1_score(target, preds, average="macro", sample_weight=np.array(target.tolist()) + 1)
    )
    restored = IgniteMetric(accumulator, lambda result: result.f1())
    restored.load_state_dict(weighted.state_dict())
    assert restored.compute() == logged["weighted_f1"]


def test_predicted_tokens_of_a_vocabulary_need_shift():
    prediction = SimpleNamespace(predictions=np.array([[6, 7, 8, 9]]), label_ids=np.array([[5, 6, 7, 8]]))
    with pytest.raises(ValueError, match="shift=True if each predicts the next label"):
        ComputeMetrics(sm.Collection({"tokens": sm.Multiclass(50257)}))(prediction)
    assert ComputeMetrics(sm.Multiclass(50257), shift=True)(prediction)["accuracy"] == 1


@pytest.fixture(scope="module")
def language_model():
    """A small GPT-2, padded sentences of different lengths, and its loss over all their tokens."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (11, 9))
    mask = (
        torch.arange(9) < to_tensor([9, 2, 5, 1, 3, 9, 2, 7, 4, 2, 8])[:, None]
    )  # One sentence has nothing to predict.
    inputs = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
    return model, inputs, model(**inputs).loss.item()


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_language_model_loss_is_independent_of_batch_size(language_model, batch_size, tmp_path):
    import transformers

    model, inputs, expected = language_model
    collection = sm.Collection({"tokens": sm.Multiclass(50, class_dim=-1), "loss": sm.Mean()})
    for rows in torch.arange(11).split(batch_size):
        output = model(**{name: values[rows] for name, values in inputs.items()})
        collection.update(output.logits[:, :-1], inputs["labels"][rows, 1:], loss=output.loss)
    assert_close(collection.compute()["loss"].mean(), expected, 1e-6)

    options = {"per_device_eval_batch_size": batch_size, "include_for_metrics": ["loss"], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
    trainer = transformers.Trainer(
        model, arguments, compute_metrics=(metrics := ComputeMetrics(collection, shift=True))
    )
    trainer.evaluate([{name: values[row] for name, values in inputs.items()} for row in range(11)])
    assert_close(metrics.result["loss"].mean(), expected, 1e-6)
