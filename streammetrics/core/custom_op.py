"""The opaque custom operator that runs `update()` under `torch.compile`, with the same kernels as eager mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.core.registry import ACCUMULATOR_REGISTRY
from streammetrics.inputs.convert import unwrap_dtensor


def create_handle(accumulator_id: int) -> Tensor:
    """Return a tensor that holds `accumulator_id`, so that one compiled graph serves any accumulator."""
    if not torch.is_inference_mode_enabled():
        return torch.from_numpy(np.array(accumulator_id))
    with torch.inference_mode(False):  # An inference tensor cannot be a mutable operator argument.
        return create_handle(accumulator_id)


def _run_update(handle: Tensor, values: Sequence[Tensor], keywords: Sequence[str]) -> None:
    positional_count = len(values) - len(keywords)
    ACCUMULATOR_REGISTRY[int(handle)]._update_eagerly(
        values[:positional_count], dict(zip(keywords, values[positional_count:], strict=True)), False
    )


# Torch 2.6 lacks this tag, but it leaves a graph with an input on the CPU, such as the handle, out of CUDA graphs.
_tags = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
# The handle is declared mutable, or the compiler would eliminate a call that returns nothing.
_library = torch.library.Library("streammetrics", "FRAGMENT")
_library.define("update(Tensor(a!) handle, Tensor[] values, str[] keywords) -> ()", tags=_tags)
_library.impl("update", _run_update, "CompositeExplicitAutograd")
_library.impl("update", lambda handle, values, keywords: None, "Meta")


def _to_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return unwrap_dtensor(value, "An input").detach()
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def call_update_op(handle: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    passed_keywords = {name: value for name, value in keywords.items() if value is not None}
    torch.ops.streammetrics.update(
        handle, [_to_tensor(value) for value in (*arguments, *passed_keywords.values())], list(passed_keywords)
    )
