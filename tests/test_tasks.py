"""A `Collection` whose members each get their own tuple of arguments."""

from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine

import streammetrics as sm
from streammetrics.integrations.huggingface import ComputeMetrics
from streammetrics.integrations.ignite import IgniteMetric
from tests.helpers import assert_close
from tests.kinds import LABELS, SCORES, compute_score_list

TOPIC, SPAM = (SCORES[:, 0], LABELS[:, 0]), (SCORES[:, 1, 0], LABELS[:, 1] > 2)
LOSSES = SCORES[:, 2, 0]


def make_collection():
    return sm.Collection({"topic": sm.Multiclass(5), "spam": sm.BinaryCurves(), "loss": sm.Mean()})


def update_separately(row_count=200, **weights):
    collection = make_collection()
    for name, arguments in (("topic", TOPIC), ("spam", SPAM), ("loss", [LOSSES])):
        collection[name].update(*(tensor[:row_count] for tensor in arguments), weight=weights.get(name))
    return collection


def select_tasks(rows):
    return {"topic": (TOPIC[0][rows], TOPIC[1][rows]), "spam": (SPAM[0][rows], SPAM[1][rows]), "loss": LOSSES[rows]}


@pytest.mark.parametrize("weights", [{}, {"loss": 2.0, "topic": 0.5}])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: sm.Window(x, 9), lambda x: sm.Collection({"heads": x})])
def test_tuples_equal_separate_updates(backend, wrap, weights):
    collection = wrap(make_collection())
    for rows in torch.arange(200).split(48):
        tasks = {
            name: tuple(map(backend.move_to_device, value)) if type(value) is tuple else value
            for name, value in select_tasks(rows).items()
        }
        backend.update(collection, **tasks, weight=weights or None)
    assert_close(compute_score_list(collection), compute_score_list(update_separately(**weights)), 1e-6)


def test_a_tuple_replaces_the_shared_arguments_of_its_member():
    collection = make_collection()
    for rows in torch.arange(200).split(48):
        tasks = select_tasks(rows)
        collection.update(*tasks.pop("topic"), **tasks)
    assert_close(compute_score_list(collection), compute_score_list(update_separately()), 1e-6)


def test_an_invalid_task_leaves_every_member_unchanged():
    collection = make_collection()
    for _ in range(4):  # The later updates take the fast path.
        collection.update(topic=TOPIC, spam=SPAM)
    checksums = [state["checksum"] for state in collection.state_dict()["members"]]
    for keywords, message in (
        ({"spam": SPAM, "topic": (TOPIC[0], TOPIC[1] + 1)}, "target"),
        ({"spam": SPAM, "topic": TOPIC[0]}, r"topic=\(preds, target\)"),
        ({"spam": SPAM, "topic": (*TOPIC, TOPIC[1])}, "weight="),
        ({"spam": SPAM, "topics": TOPIC}, "'topic'"),
    ):
        with pytest.raises(ValueError, match=message):
            collection.update(**keywords)
    assert checksums == [state["checksum"] for state in collection.state_dict()["members"]]


def test_wrapped_members_take_their_own_arguments():
    members = {"pair": sm.Paired(sm.Binary()), "site": sm.Grouped(sm.Binary(), 2), "cases": sm.PerCase(sm.Binary())}
    collection = sm.Collection(members)
    collection.update(
        pair=([1, 0], [1, 1], [1, 1]),
        site=([1, 0], [1, 1]),
        cases=([[1], [0]], [[1], [1]]),
        groups=[0, 1],
        ids=["a", "b"],
    )
    result = collection.compute()
    assert (result["pair"].a.recall(), result["pair"].b.recall(), result["site"][1].recall()) == (0.5, 1, 0)
    assert result["cases"].ids == ["a", "b"]


@pytest.mark.parametrize(
    ("loss", "expected_mean", "expected_count"),
    [([[1.0, 3, 0], [0, 0, 0]], 2, 2), ([1.0, 3, 0, 0, 0, 0], 2, 2), ([4.0, 0], 4, 1), (5.0, 5, 1)],
)
def test_the_loss_counts_where_any_task_has_a_target(loss, expected_mean, expected_count):
    collection = sm.Collection({"ner": sm.Multiclass(5), "pos": sm.Multiclass(5, ignore_index=-1), "loss": sm.Mean()})
    entities, tags = torch.tensor([[2, -100, -100], [-100] * 3]), torch.tensor([[-1, 3, -1], [-1] * 3])
    scores = torch.zeros(2, 5, 3)
    for _ in range(4):  # The later updates may take the fast path.
        collection.reset()
        collection.update(ner=(scores, entities), pos=(scores, tags), loss=torch.tensor(loss))
    assert (collection["loss"].compute().mean(), collection["loss"].compute().n) == (expected_mean, expected_count)


def test_drop_padding_applies_to_each_task():
    sampler, collection = torch.utils.data.DistributedSampler(range(199), 2, 1), make_collection()
    collection.drop_padding(sampler)
    for rows in torch.arange(100).split(16):
        collection.update(**select_tasks(rows))
    assert_close(compute_score_list(collection), compute_score_list(update_separately(99)), 1e-6)


@pytest.mark.slow
def test_tuples_compile_without_a_graph_break():
    collection = make_collection()
    torch.compile(lambda tasks: collection.update(**tasks), fullgraph=True, backend="aot_eager")(select_tasks(...))
    assert_close(compute_score_list(collection), compute_score_list(update_separately()), 1e-6)


def test_ignite_routes_each_form_of_output():
    preds, target = ({"topic": TOPIC[index], "spam": SPAM[index]} for index in (0, 1))
    expected = update_separately().compute().to_dict()
    for output in (
        select_tasks(...),
        {"y_pred": preds, "y": target, "loss": LOSSES},
        (preds, target, {"loss": LOSSES}),
    ):
        IgniteMetric(make_collection()).attach(engine := Engine(lambda engine, batch: batch), "all")
        metrics = engine.run([output]).metrics
        assert (metrics["topic/f1"], metrics["spam/auroc"]) == (expected["topic/f1"], expected["spam/auroc"])
        assert metrics["loss"] == pytest.approx(expected["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}])
def test_trainer_routes_several_labels_and_resizes(mode, tmp_path):
    import transformers

    class TwoHeads(torch.nn.Linear):
        def forward(self, topic_scores, image, topics, masks):
            return {"loss": topic_scores.mean(), "topic_logits": topic_scores, "mask_logits": image}

    images, masks = SCORES[:20].mT.reshape(20, 5, 2, 3), LABELS[:20].repeat(1, 4).reshape(20, 4, 6)
    collection = sm.Collection(
        {"topic": sm.Multiclass(5), "mask": sm.Multiclass(5, resize="bilinear"), "loss": sm.Mean()}
    )
    data = [
        dict(zip(("topic_scores", "topics", "image", "masks"), row, strict=True))
        for row in zip(*TOPIC, images, masks, strict=False)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, label_names=["topics", "masks"],
        include_for_metrics=["loss"], per_device_eval_batch_size=5, **mode,
    )  # fmt: skip
    logged = transformers.Trainer(TwoHeads(1, 1), arguments, compute_metrics=ComputeMetrics(collection)).evaluate(data)
    collection.update(topic=(TOPIC[0][:20], TOPIC[1][:20]), mask=(images, masks))
    expected = collection.compute().to_dict("eval_")
    assert [logged[key] for key in ("eval_topic/f1", "eval_mask/f1")] == [
        expected["eval_topic/f1"],
        expected["eval_mask/f1"],
    ]
    swapped = ComputeMetrics(sm.Collection({"mask": sm.Multiclass(5), "topic": sm.Multiclass(5)}))
    with pytest.raises(ValueError, match="order of label_names"):
        transformers.Trainer(TwoHeads(1, 1), arguments, compute_metrics=swapped).evaluate(data)
    with pytest.raises(ValueError, match="2 sets of labels"):
        ComputeMetrics(sm.Multiclass(5))(SimpleNamespace(predictions=TOPIC, label_ids=TOPIC))


def test_scalar_and_masked_losses_of_several_tasks():
    collection, scores = (
        sm.Collection({"a": sm.Multiclass(3), "b": sm.Multiclass(3), "loss": sm.Mean()}),
        torch.zeros(4, 3),
    )
    collection.update(a=(scores[:1], [0]), b=(scores[:1], [1]), loss=1.0)
    tasks = {"a": (scores, [0, 1, -100, -100]), "b": (scores, [0, 1, 2, -100])}
    collection.update(**tasks, loss=[2.0, 3, 4], weight=[1, 1, 2, 5])
    assert collection["loss"].compute().mean() == (1 + 2 + 3 + 2 * 4) / 5


def test_trainer_loss_is_weighted_by_the_pixels_that_are_not_ignored():
    metrics = ComputeMetrics(
        sm.Collection({"mask": sm.Multiclass(4, ignore_index=255, resize="bilinear"), "loss": sm.Mean()})
    )
    masks = torch.tensor([[[0, 1], [2, 3]], [[1, 255], [255, 255]]])
    prediction = SimpleNamespace(predictions=torch.zeros(2, 4, 1, 1), label_ids=masks, losses=torch.tensor([1.0, 6]))
    assert metrics(prediction)["loss"] == 2
