import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from seqeval import metrics as seqeval
from seqeval import scheme as seqeval_schemes

import streammetrics as sm
from tests.helpers import assert_close, choose_random, compute_with_random_batching, rngs, to_tensor

PREFIXES = {None: "BIES", "IOB2": "BI", "IOBES": "BIES", "BILOU": "BILU"}
TAGS = ["O", "B-PER", "I-PER"]


@given(rng=rngs)
@pytest.mark.parametrize("scheme", PREFIXES)
def test_span_scores_match_seqeval(backend, scheme, rng):
    entity_types = ["LOC", "creative-work"][: rng.integers(1, 3)]
    tags = rng.permutation(
        ["O", *(f"{prefix}-{entity_type}" for entity_type in entity_types for prefix in PREFIXES[scheme])]
    ).tolist()
    y_true = rng.integers(len(tags), size=(rng.integers(1, 12), rng.integers(1, 14)))
    y_pred = np.where(rng.random(y_true.shape) < 0.8, y_true, rng.integers(len(tags), size=y_true.shape))
    valid_mask, repeat_counts = (
        rng.random(y_true.shape) < 0.8,
        choose_random(rng, [None, rng.integers(1, 4, len(y_true))]),
    )
    true_tags, predicted_tags = (
        [[tags[index] for index in row[row_mask]] for row, row_mask in zip(ids, valid_mask, strict=True)]
        for ids in (y_true, y_pred)
    )
    preds = choose_random(
        rng, [to_tensor(y_pred), torch.nn.functional.one_hot(to_tensor(y_pred), len(tags)).bfloat16()]
    )
    weight = None if repeat_counts is None else to_tensor(repeat_counts)
    result = compute_with_random_batching(
        backend,
        rng,
        lambda: sm.Spans(tags, scheme=scheme),
        preds,
        to_tensor(np.where(valid_mask, y_true, -100)),
        weight=weight,
    )
    text_metric = sm.Spans(tags, scheme=scheme)
    text_metric.update(predicted_tags, true_tags, weight=weight)
    assert_close([*text_metric.compute().to_dict(per_class=True).values()], [*result.to_dict(per_class=True).values()])

    row_indices = np.repeat(np.arange(len(y_true)), 1 if repeat_counts is None else repeat_counts)
    seqeval_options = {"mode": "strict", "scheme": getattr(seqeval_schemes, scheme)} if scheme else {}
    for average in ("micro", "macro", "weighted") if result.n else ():
        for name in ("precision", "recall", "f1"):
            reference_function = getattr(seqeval, f"{name}_score")
            expected = reference_function(
                [true_tags[index] for index in row_indices],
                [predicted_tags[index] for index in row_indices],
                average=average,
                zero_division=0,
                **seqeval_options,
            )
            assert_close(getattr(result, name)(average), expected)
    assert_close(result.f1(), result.f1("micro"))


@pytest.mark.parametrize(
    "make_container",
    [
        lambda rows: rows,
        pd.Series,
        lambda rows: [np.array(row) for row in rows],
        lambda rows: [[TAGS.index(tag) for tag in row] for row in rows],
        lambda rows: [to_tensor([TAGS.index(tag) for tag in row], dtype=torch.long) for row in rows],
        lambda rows: [tag for row in rows for tag in (*row, "O")],
    ],
)
def test_spans_end_at_sentence_boundaries(make_container):
    metric = sm.Spans(TAGS)
    metric.update(
        make_container([["O", "B-PER"], [], ["I-PER", "O", "O"]]),
        make_container([["O", "B-PER"], [], ["I-PER", "I-PER", "O"]]),
    )
    result = metric.compute()
    assert (result.classes, result.tp[0], result.fp[0], result.fn[0], result.n) == (["PER"], 1, 1, 1, 2)


def test_text_without_entities_uses_zero_division():
    metric = sm.Spans(TAGS)
    metric.update([["O"]], [["O"]])
    assert (metric.compute().f1(), metric.compute().f1(zero_division=1)) == (0, 1)


@pytest.mark.parametrize(
    ("invalid_call", "error_pattern"),
    [
        (lambda: sm.Spans(["O", "PER"]), "tags holds 'PER'"),
        (lambda: sm.Spans(["O", "S-PER"], scheme="IOB2"), "'S-PER'.*IOB2"),
        (lambda: sm.Spans(TAGS, scheme="BIO"), "scheme is 'BIO'"),
        (lambda: sm.Spans(TAGS).update([["O"], ["O"]], [["O"], ["O", "O"]]), "1 tags in sentence 1 and target has 2"),
        (lambda: sm.Spans(TAGS).update([["O"]], [["O"], ["O"]]), "1 sentences and target has 2"),
        (lambda: sm.Spans(TAGS).update([["B-LOC"]], [["O"]]), "preds holds 'B-LOC'"),
        (lambda: sm.Spans(TAGS).update([["O"]], [["O"]], weight=[-1]), "weight holds -1"),
        (lambda: sm.Spans(TAGS).update(*torch.zeros(2, 2, 3), weight=torch.ones(2, 3)), "each of the 2 sentences"),
        (lambda: sm.Spans(TAGS).compute().interval("f1"), "not independent"),
    ],
)
def test_invalid_arguments_raise(invalid_call, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        invalid_call()


def test_padding_tag_can_be_ignored():
    metric = sm.Spans([*TAGS, "[PAD]"], ignore_index="[PAD]")
    metric.update([["B-PER", "O", "I-PER", "[PAD]"]], [["B-PER", "[PAD]", "I-PER", "O"]])
    assert metric.compute().f1() == 1


SPELLINGS = {
    "underscore": lambda prefix, entity_type: f"{prefix}_{entity_type}",
    "suffix": lambda prefix, entity_type: f"{entity_type}-{prefix}",
    "lower case": lambda prefix, entity_type: f"{prefix.lower()}-{entity_type}",
    "lower case suffix": lambda prefix, entity_type: f"{entity_type}_{prefix.lower()}",
    "BMEWO": lambda prefix, entity_type: f"{ {'I': 'M', 'S': 'W'}.get(prefix, prefix) }-{entity_type}",
}


@pytest.mark.parametrize("format_tag", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("scheme", PREFIXES)
def test_tag_format_variants_match_standard_format(scheme, format_tag):
    entity_types = ["PER", "creative-work", "WORK_OF_ART", "E-mail", "vitamin_B"]
    pairs = [(prefix, entity_type) for entity_type in entity_types for prefix in PREFIXES[scheme]]
    special_tags = ["o", "[PAD]", "[CLS]", "<pad>", "</s>", "PAD"]
    tags = [*special_tags, *(format_tag(*pair) for pair in pairs)]
    standard_tags = ["O", *map("-".join, pairs)]
    y_pred, y_true = np.random.default_rng(0).integers(len(tags), size=(2, 200, 30))
    y_pred = np.where(y_pred % 2, y_true, y_pred)
    standard_metric, variant_metric = sm.Spans(standard_tags, scheme=scheme), sm.Spans(tags, scheme=scheme)
    standard_metric.update(*(np.maximum(ids - len(special_tags) + 1, 0) for ids in (y_pred, y_true)))
    variant_metric.update(np.array(tags)[y_pred], y_true)
    assert variant_metric.compute().classes == entity_types
    scores, expected = (metric.compute().to_dict(per_class=True) for metric in (variant_metric, standard_metric))
    del scores["accuracy"], expected["accuracy"]  # Token accuracy distinguishes special tags from "O".
    assert scores == expected


@pytest.mark.parametrize(
    ("tags", "entity_types"),
    [
        (["O", "E-B", "E-I", "[PAD]"], ["B", "I"]),
        (["O", "B-X_I", "I-X_I"], ["X_I"]),
        (["O", "B-per", "B-PER", "B-[PAD]", "B-O"], ["per", "PER", "[PAD]", "O"]),
        (["B", "M", "E", "S"], ["_"]),
        (["O", "B-PER", "B-PER", "O"], ["PER"]),
    ],
)
def test_entity_types_are_parsed_verbatim(tags, entity_types):
    assert sm.Spans(tags).compute().classes == entity_types


@pytest.mark.parametrize(
    ("tags", "error_pattern"),
    [
        (["O", "B_I", "I_I"], "'B_I', which may mean 'B-I' or 'I-B'"),
        (["O", "B-PER", "I-PER", "LOC-B"], "'LOC-B' beside .*same way round"),
        (["O", "B-PER", "<B-LOC>"], "tags holds '<B-LOC>'"),
        (["O", "B-PER", "X"], "tags holds 'X'"),
        (["O", "[PAD]"], "at least 1"),
        (10**9, "must list names"),
    ],
)
def test_ambiguous_tags_are_rejected(tags, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        sm.Spans(tags)


@pytest.mark.parametrize("is_per_case", [False, True])
def test_special_targets_are_excluded_from_token_accuracy(backend, is_per_case):
    metric = sm.Spans(["[PAD]", "O", "B-X"])
    preds, target = to_tensor([[2, 2, 0, 0, 0, 0, 0, 0]]), to_tensor([[2, 1, 0, 0, 0, 0, 0, 0]])
    result = backend.update_and_compute(sm.PerCase(metric) if is_per_case else metric, preds, target)
    assert (result.pooled if is_per_case else result).accuracy() == 0.5
