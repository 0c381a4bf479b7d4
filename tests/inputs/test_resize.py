"""`resize="bilinear"` against `interpolate` followed by a plain update."""

import math
import pickle

import pytest
import torch
from torch.nn.functional import interpolate, one_hot

import streammetrics as sm
from streammetrics.inputs import resize
from tests.gpu import OperationLog
from tests.kinds import compute_score_list
from tests.result_factories import update_and_compute


@pytest.fixture(autouse=True, params=[0, 2**22], ids=["strips", "whole"])
def set_whole_batch_limit(request, monkeypatch):
    monkeypatch.setattr(resize, "MAX_WHOLE_BATCH_ELEMENTS", request.param)


def make_images(class_count=5, source_size=(4, 6), size=(13, 17)):
    """Return float64 logits, which do not tie, the same at full size, and masks."""
    torch.manual_seed(0)
    logits, target = torch.randn(3, class_count, *source_size).double(), torch.randint(max(2, class_count), (3, *size))
    target[:, 0] = -100
    return logits, interpolate(logits, size, mode="bilinear", align_corners=False), target


@pytest.mark.parametrize("strip_elements", [200, 2**20])
@pytest.mark.parametrize("sizes", [((4, 6), (13, 17)), ((9, 8), (5, 5)), ((1, 1), (3, 2)), ((4, 4), (4, 4))])
def test_counts_equal_those_of_interpolated_scores(backend, sizes, strip_elements, monkeypatch):
    monkeypatch.setattr(resize, "MAX_CPU_STRIP_ELEMENTS", strip_elements)
    logits, resized, target = make_images(5, *sizes)
    expected = update_and_compute(sm.Multiclass(5), resized, target).confusion_matrix()
    metric, channels_last = sm.Multiclass(5, resize="bilinear"), sm.Multiclass(5, class_dim=-1, resize="bilinear")
    for _ in range(2):
        backend.update(metric, logits, target)
    assert (backend.update_and_compute(metric, logits.numpy(), target).confusion_matrix() == 3 * expected).all()
    assert (
        backend.update_and_compute(channels_last, logits.movedim(1, -1), target).confusion_matrix() == expected
    ).all()


@pytest.mark.parametrize("select", [lambda x: x[:, 0], lambda x: x[:, :1], lambda x: x], ids=["plain", "one", "two"])
def test_binary_scores_are_resized(select):
    logits, resized, target = make_images(2)
    actual = update_and_compute(sm.Binary(scores="logits", resize="bilinear"), select(logits), target)
    assert actual.to_dict() == update_and_compute(sm.Binary(scores="logits"), select(resized), target).to_dict()
    assert update_and_compute(sm.Binary(resize="bilinear"), torch.ones(3, 7, 11), target).recall() == 1


@pytest.mark.parametrize(
    ("wrap", "keywords"),
    [
        (sm.PerCase, {}),
        (lambda metric: sm.Window(metric, 2), {"weight": torch.tensor([1.0, 2, 3])}),
        (lambda metric: sm.Grouped(metric, 2), {"groups": [0, 1, 0]}),
        (lambda metric: sm.Collection({"mask": metric, "loss": sm.Mean()}), {"loss": 0.5}),
    ],
)
def test_wrappers_resize(wrap, keywords):
    logits, resized, target = make_images()
    actual, expected = (
        wrap(sm.Multiclass(5, per_sample=wrap is not sm.PerCase, resize=mode)) for mode in ("bilinear", None)
    )
    actual.update(logits, target, **keywords)
    expected.update(resized, target, **keywords)
    assert compute_score_list(pickle.loads(pickle.dumps(actual))) == compute_score_list(expected)


def test_other_forms_of_the_target():
    logits, resized, target = make_images(3)
    target = target.clamp(min=0)
    expected = update_and_compute(sm.Multiclass(3), resized, target).to_dict()
    for classes, arguments, labels in (
        (3, {}, target[:, None]),
        (3, {"one_hot": True}, one_hot(target).movedim(-1, 1)),
        ([7, 2**40 + 1, 3], {}, torch.tensor([7, 2**40 + 1, 3])[target]),
        ([1, 2, 3], {}, target + 1),
    ):
        assert (
            update_and_compute(sm.Multiclass(classes, resize="bilinear", **arguments), logits, labels).to_dict()
            == expected
        )
    ragged = update_and_compute(sm.Multiclass(3, resize="bilinear"), list(logits[:2]), [target[0], target[1, :5]])
    assert ragged.n == 13 * 17 + 5 * 17


def test_invalid_input_raises_or_counts_as_wrong():
    logits, resized, target = make_images()
    logits[0, 2, 3, 3] = math.nan
    with pytest.raises(ValueError, match=r"(?i)preds.*nan"):
        sm.Multiclass(5, resize="bilinear").update(logits, target)
    resized = interpolate(logits, target.shape[1:], mode="bilinear")
    actual = update_and_compute(sm.Multiclass(5, resize="bilinear", on_invalid="wrong"), logits, target)
    assert actual.unanswered == update_and_compute(sm.Multiclass(5, on_invalid="wrong"), resized, target).unanswered > 0
    for arguments, message in (({"resize": "nearest"}, "bilinear"), ({"resize": "bilinear", "top_k": 2}, "top_k")):
        with pytest.raises(ValueError, match=message):
            sm.Multiclass(5, **arguments)


def test_no_intermediate_tensor_has_the_full_size():
    class SizeLog(OperationLog):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    sizes, logits, target = [], torch.randn(1, 150, 64, 64), torch.randint(150, (1, 256, 256))
    with SizeLog():
        sm.Multiclass(150, resize="bilinear").update(logits, target)
    assert 0 < max(sizes) < 150 * 256 * 256 / 4
