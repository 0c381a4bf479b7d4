import torch
import torchmetrics

from streammetrics import compat

TASKS = ("Binary", "Multiclass", "Multilabel")
CLASS_NAMES = [name for name in compat.__all__ if name.startswith(TASKS)]


def assert_tensors_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5, equal_nan=True, check_device=False)


def get_functional(library, name):
    [function_name] = [
        candidate
        for candidate in torchmetrics.functional.classification.__all__
        if candidate.replace("_", "") == name.lower()
    ]
    return getattr(library.functional.classification, function_name)
