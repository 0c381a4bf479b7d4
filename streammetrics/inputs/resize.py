"""Resizes scores to the target's height and width, as `interpolate(mode="bilinear", align_corners=False)` does."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from streammetrics.kernels.devices import upload_tensor
from streammetrics.kernels.spec import CountSpec, Labels

# A strip of resized scores fits the CPU's cache. On a GPU, larger strips need fewer launches.
MAX_CPU_STRIP_ELEMENTS, MAX_DEVICE_STRIP_ELEMENTS = 2**21, 2**24
MAX_WHOLE_BATCH_ELEMENTS = 2**22  # Up to this size, counting the scores directly is faster than counting labels.

# From (N, C, H, W) scores: each pixel's best class index, and a negative code where a score is NaN.
Classify: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


def resize_scores(
    spec: CountSpec, scores: Tensor, target: Tensor, is_one_hot: bool, classify: Classify | None
) -> Tensor:
    """Return the resized scores, or for several classes only their arg-max. Any other input is returned as it is.

    Without `classify`, only the shape and dtype of the result are meaningful.
    """
    is_binary = spec.threshold_spec is not None
    is_image = scores.ndim in ((3, 4) if is_binary else (4,)) and target.ndim in (3, 4) and -4 <= spec.class_dim < 4
    if not (is_image and scores.is_floating_point() and scores.numel() and len(scores) == len(target)):
        return scores
    images = scores.detach().movedim(spec.class_dim, 1) if scores.ndim == 4 else scores.detach()[:, None]
    size = (target.movedim(spec.class_dim, 1) if target.ndim == 4 else target).shape[-2:]
    if images.shape[-2:] == size or not size.numel() or not (is_binary or images.shape[1] == spec.preds.size):
        return scores
    if not (is_binary or is_one_hot or images.shape[:2].numel() * size.numel() <= MAX_WHOLE_BATCH_ELEMENTS):
        shape = (len(images), *size)
        labels = _predict_labels(images, size, spec.preds, classify) if classify else images.new_empty(()).expand(shape)
        return labels.unsqueeze(spec.class_dim) if target.ndim == 4 and target.shape[spec.class_dim] == 1 else labels
    # A small batch, at most two channels, or a one-hot target that is itself this large.
    resized = _interpolate_scores(images := _widen_scores(images), size)
    if is_binary:  # Rounding must not take a probability out of its range.
        resized.clamp_(images.min().nan_to_num(-math.inf), images.max().nan_to_num(math.inf))
    return resized.movedim(1, spec.class_dim) if scores.ndim == 4 else resized[:, 0]


def _widen_scores(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def _interpolate_scores(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    return interpolate(scores, size, mode="bilinear", align_corners=False)


def _predict_labels(images: Tensor, size: torch.Size, labels: Labels, classify: Classify) -> Tensor:
    """Return each output pixel's label as a float, which is NaN where a score is."""
    has_large_labels = max(map(abs, labels.values or (labels.first, labels.first + labels.size))) > 2**24
    predictions = images.new_empty((len(images), *size), dtype=torch.float64 if has_large_labels else torch.float32)
    label_table = upload_tensor(torch.tensor(labels.values, device="cpu"), images.device) if labels.values else None
    for region, strip in _iterate_strips(images, *size):
        indices, codes = (values.view(predictions[region].shape) for values in classify(strip))
        if label_table is not None or labels.first:
            indices = indices.long().clamp(0, labels.size - 1)
            indices = indices + labels.first if label_table is None else label_table[indices]
        predictions[region].copy_(indices).masked_fill_(codes < 0, math.nan)
    return predictions


def _iterate_strips(images: Tensor, height: int, width: int) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Yield the resized scores in pieces, each with the images and the output rows that it covers."""
    image_count, class_count, source_height, source_width = images.shape
    max_elements = MAX_CPU_STRIP_ELEMENTS if images.is_cpu else MAX_DEVICE_STRIP_ELEMENTS
    strip_height = max(1, max_elements // (class_count * max(width, source_width)))
    image_step = max(1, strip_height // max(height, source_height))
    for first_image in range(0, image_count, image_step):
        selected = slice(first_image, first_image + image_step)
        pixels = _widen_scores(images[selected]).permute(0, 2, 3, 1).contiguous()  # Channels last vectorizes best.
        if strip_height >= height:
            yield (selected, slice(None)), _interpolate_scores(pixels.permute(0, 3, 1, 2), (height, width))
            continue
        # Bilinear interpolation is separable: blend the source rows first, while they are narrow.
        source_rows = (torch.arange(height, device=pixels.device, dtype=pixels.dtype) + 0.5) * (source_height / height)
        upper_rows = source_rows.sub_(0.5).clamp_(min=0).long()
        lower_rows, fractions = (
            (upper_rows + 1).clamp_(max=source_height - 1),
            (source_rows - upper_rows)[:, None, None],
        )
        for first_row in range(0, height, strip_height):
            rows = slice(first_row, first_row + strip_height)
            strip = pixels.index_select(1, upper_rows[rows]).mul_(1 - fractions[rows])
            strip = strip.addcmul_(pixels.index_select(1, lower_rows[rows]), fractions[rows]).permute(0, 3, 1, 2)
            yield (selected, rows), _interpolate_scores(strip, (strip.shape[2], width))
