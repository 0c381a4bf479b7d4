"""One accumulator of each kind, and input rows for it."""

import numpy as np
import torch

import streammetrics as sm

TAGS = ["O", "B-x", "I-x", "B-y", "I-y"]


class Margin(sm.Sums):
    fields = {"margin": (), "rows": ()}  # noqa: RUF012

    def per_row(self, preds, target):
        top_scores = preds.topk(2).values
        return {"margin": top_scores[:, 0] - top_scores[:, 1], "rows": torch.ones_like(target)}

    def read(self, margin, rows):
        return margin / rows


def make_collection():
    members = {"class": sm.Multiclass(5, top_k=2), "curves": sm.MulticlassCurves(5), "margin": Margin()}
    return sm.Collection(members | {"loss": sm.Mean(), "recent": sm.Window(sm.Mean(), 100)})


ACCUMULATOR_FACTORIES = {
    "binary": lambda: sm.Binary(threshold=0.4),
    "multiclass": lambda: sm.Multiclass(list("abcde"), top_k=2, per_sample=True),
    "no matrix": lambda: sm.Multiclass(5, confusion_matrix=False),
    "multilabel": lambda: sm.Multilabel(5, threshold=[0.1, 0.2, 0.2, 0.3, 0.2], per_sample=True),
    "multilabel top k": lambda: sm.Multilabel(5, top_k=[1, 3], threshold=0.2),
    "label lists": lambda: sm.Multilabel(5, top_k=[1, 3], targets="indices", threshold=0.2, per_sample=True),
    "grouped label lists": lambda: sm.Grouped(sm.Multilabel(5, top_k=2, targets="indices"), 3),
    "window of label lists": lambda: sm.Window(sm.Multilabel(5, top_k=2, targets="indices"), 100),
    "binary curves": sm.BinaryCurves,
    "binary bins": lambda: sm.BinaryCurves(max_bytes=600),
    "multiclass curves": lambda: sm.MulticlassCurves(5, scores="logits"),
    "multiclass bins": lambda: sm.MulticlassCurves(5, max_bytes=2400),
    "multilabel curves": lambda: sm.MultilabelCurves(5),
    "multilabel bins": lambda: sm.MultilabelCurves(5, max_bytes=2400),
    "spans": lambda: sm.Spans(TAGS),
    "grouped": lambda: sm.Grouped(sm.Multiclass(5, per_sample=True), ["p", "q", "r"]),
    "grouped multilabel": lambda: sm.Grouped(sm.Multilabel(5, threshold=0.2), 3),
    "window": lambda: sm.Window(sm.Multiclass(5), 100),
    "paired": lambda: sm.Paired(sm.Multiclass(5, top_k=2)),
    "paired multilabel": lambda: sm.Paired(sm.Multilabel(5, threshold=0.2)),
    "paired binary curves": lambda: sm.Paired(sm.BinaryCurves()),
    "paired multiclass curves": lambda: sm.Paired(sm.MulticlassCurves(5, scores="logits")),
    "paired cases": lambda: sm.Paired(sm.PerCase(sm.Multiclass(5, class_dim=-1))),
    "paired cases of spans": lambda: sm.Paired(sm.PerCase(sm.Spans(TAGS))),
    "mean": sm.Mean,
    "collection": make_collection,
    "grouped collection": lambda: sm.Grouped(make_collection(), 3),
    "grouped binary bins": lambda: sm.Grouped(sm.BinaryCurves(max_bytes=600), 3),
    "window of binary curves": lambda: sm.Window(sm.BinaryCurves(), 100),
    "window of multiclass curves": lambda: sm.Window(sm.MulticlassCurves(5), 100),
    "grouped multiclass curves": lambda: sm.Grouped(sm.MulticlassCurves(5), 3),
    "plain collection": lambda: sm.Collection(
        {"class": sm.Multiclass(5), "curves": sm.MulticlassCurves(5), "loss": sm.Mean(), "recent": sm.Mean()}
    ),
    "binary calibration": lambda: sm.BinaryCalibration(scores="probabilities"),
    "multiclass calibration": lambda: sm.MulticlassCalibration(5, scores="logits", bins=10),
    "cases": lambda: sm.PerCase(sm.Multiclass(5, class_dim=-1)),
    "cases of spans": lambda: sm.PerCase(sm.Spans(TAGS)),
    "grouped binary cases": lambda: sm.Grouped(sm.PerCase(sm.Binary()), 3),
    "discovered grouped": lambda: sm.Grouped(sm.Multiclass(5, per_sample=True)),
    "discovered grouped binary curves": lambda: sm.Grouped(sm.BinaryCurves()),
    "discovered grouped collection": lambda: sm.Grouped(make_collection()),
}

_rng = np.random.default_rng(0)
SCORES = torch.tensor(_rng.normal(size=(200, 6, 5))).float().softmax(-1)
LABELS = torch.where(
    torch.tensor(_rng.random((200, 6))) < 0.6, SCORES.argmax(-1), torch.tensor(_rng.integers(0, 5, (200, 6)))
)
WEIGHTS = torch.tensor(_rng.integers(1, 9, 200) / 4)


def make_update_arguments(kind, rows, weighted=False):
    """Return the positional and keyword arguments of `update` for the row indices `rows`."""
    rows = torch.tensor(list(rows), dtype=torch.long)
    scores, labels = SCORES[rows], LABELS[rows]
    preds, target = scores[:, 0], labels[:, 0]
    if "binary" in kind:
        preds, target = scores[..., 0] * 0.5 + scores[..., 1] * 0.9, labels < 2
    elif "multilabel" in kind:
        target = torch.nn.functional.one_hot(target, 5)
    elif "label lists" in kind:
        target = labels[:, :3].masked_fill(labels[:, 3:] == 0, -100)
    elif kind == "spans" or "cases" in kind:
        preds, target = scores, labels
    elif "calibration" in kind:
        preds = preds.double()  # In float32, the back ends round exponentials differently.
    preds_b = preds.flip(-1) if "binary" in kind or "cases" in kind else scores[:, 1]
    arguments = [preds, preds_b, target] if "paired" in kind else [preds, target]
    keywords = {"weight": WEIGHTS[rows]} if weighted else {}
    if "grouped" in kind:
        keywords["groups"] = rows % 3
    if kind in {"cases", "paired cases", "grouped binary cases"}:
        keywords["ids"] = rows % 7
    if "collection" in kind:
        # "recent" has several values per target, so it needs its own weight: the flat form of `weight={"recent": ...}`.
        member_weight = keywords.get("weight", torch.ones(len(rows)))
        keywords |= {"loss": scores[:, 1, 0], "recent": scores[:, 2], "weight/recent": member_weight}
    return [scores[:, 0]] if kind == "mean" else arguments, keywords


def update_with_rows(
    metric, kind, rows, weighted=False, update=lambda metric, *args, **kwargs: metric.update(*args, **kwargs)
):
    arguments, keywords = make_update_arguments(kind, rows, weighted)
    update(metric, *arguments, **keywords)
    return metric


def make_updated_accumulator(kind, rows, weighted=False):
    return update_with_rows(ACCUMULATOR_FACTORIES[kind](), kind, rows, weighted)


def compute_score_list(metric, **arguments):
    return list(metric.compute(**arguments).to_dict(per_class=True).values())
