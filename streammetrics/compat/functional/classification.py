"""The function of each compat class, such as `multiclass_f1_score`, with torchmetrics' arguments."""

import inspect
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchmetrics.functional import classification as torchmetrics_functions

from streammetrics.compat import classification, module_aliases
from streammetrics.compat.signatures import (
    SignatureCopyingMetric,
    add_keyword_parameters,
    bind_arguments,
    build_docstring,
)

__getattr__ = module_aliases.make_fallback_getattr("torchmetrics.functional.classification")


def _make_function(metric_class: Any, name: str) -> Callable[..., Any]:
    """Return the function `name`. It caches one metric per set of arguments, which scores but never accumulates."""
    is_task_specific = issubclass(metric_class, SignatureCopyingMetric)
    task_classes = [metric_class] if is_task_specific else list(metric_class._task_classes.values())
    signature = inspect.signature(getattr(torchmetrics_functions, name))
    for task_class in task_classes:
        signature = add_keyword_parameters(signature, task_class._get_extra_keywords())

    def make_metric(backend: str | None, /, *args: Any, **kwargs: Any) -> SignatureCopyingMetric:
        arguments = bind_arguments(signature, name, None, None, *args, **kwargs)
        del arguments["preds"], arguments["target"]
        return metric_class(**arguments) if is_task_specific else metric_class._create_task_metric(arguments, signature)  # type: ignore[no-any-return]

    get_cached_metric = lru_cache(maxsize=32, typed=True)(make_metric)

    def score_batch(preds: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(score_batch)(preds, target, *args, **kwargs)
        backend = os.environ.get("STREAMMETRICS_BACKEND")  # A metric's plans belong to one back end.
        try:
            metric = get_cached_metric(backend, *args, **kwargs)
        except TypeError:  # A list of thresholds is unhashable. Any other cause raises again below.
            metric = None
        return (make_metric(backend, *args, **kwargs) if metric is None else metric)._compute_functional_value(
            preds, target
        )

    public_function = _wrap_with_signature(name, signature, score_batch)
    public_function.__doc__ = build_docstring(task_classes[0].__mro__[1].__doc__, signature)
    return public_function


def _wrap_with_signature(name: str, signature: inspect.Signature, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `function` with `signature`. Its `vars()` must stay empty, because programs copy them."""
    parameters = signature.parameters.values()
    bare_signature = inspect.Signature(
        [parameter.replace(default=parameter.empty, annotation=parameter.empty) for parameter in parameters]
    )
    arguments = (
        f"{parameter.name}={parameter.name}" if parameter.kind == parameter.KEYWORD_ONLY else str(parameter)
        for parameter in bare_signature.parameters.values()
    )
    namespace: dict[str, Any] = {"function": function, "__name__": __name__}
    exec(f"def {name}{bare_signature}: return function({', '.join(arguments)})", namespace)
    public_function, optional_parameters = (
        namespace[name],
        [parameter for parameter in parameters if parameter.default is not parameter.empty],
    )
    public_function.__defaults__ = tuple(
        parameter.default for parameter in optional_parameters if parameter.kind != parameter.KEYWORD_ONLY
    )
    public_function.__kwdefaults__ = {
        parameter.name: parameter.default
        for parameter in optional_parameters
        if parameter.kind == parameter.KEYWORD_ONLY
    }
    annotations = {parameter.name: parameter.annotation for parameter in parameters} | {
        "return": signature.return_annotation
    }
    public_function.__annotations__ = {key: value for key, value in annotations.items() if value is not signature.empty}
    return public_function  # type: ignore[no-any-return]


def _make_functions() -> dict[str, Callable[..., Any]]:
    """Create the functions. Each has the name of its class, ignoring case and underscores."""
    classes = {name.lower(): getattr(classification, name) for name in classification.__all__}
    functions = {}
    for name in torchmetrics_functions.__all__:
        if metric_class := classes.get(name.replace("_", "")):
            functions[name] = _make_function(metric_class, name)
            module_aliases.register_replacement(getattr(torchmetrics_functions, name), functions[name])
    return functions


COMPAT_FUNCTIONS = _make_functions()
globals().update(COMPAT_FUNCTIONS)
