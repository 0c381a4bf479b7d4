"""Classes that take their arguments from torchmetrics' class of the same name."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torchmetrics.classification
from torch import Tensor

from streammetrics.compat.base import UNSUPPORTED_ARGUMENTS, Adapter, is_defined_in_streammetrics
from streammetrics.core.accumulator import Accumulator
from streammetrics.inputs import checks

TASKS = ("binary", "multiclass", "multilabel")
BASE_METRIC_ARGUMENTS = {*UNSUPPORTED_ARGUMENTS, "process_group", "sync_on_compute", "compute_with_cache"}
COPIED_CLASS_ATTRIBUTES = ("higher_is_better", "plot_lower_bound", "plot_upper_bound", "plot_legend_name")

# The description of each argument in `help()`.
ARGUMENT_DESCRIPTIONS = {
    "preds": "The model's scores or labels, with any classes on axis 1.",
    "target": "The true labels.",
    "task": '"binary", "multiclass" or "multilabel".',
    "num_classes": "The number of classes, in a multiclass task.",
    "num_labels": "The number of labels, in a multilabel task.",
    "beta": "The weight of recall relative to precision.",
    "threshold": "A probability above this is positive.",
    "thresholds": "The probabilities to evaluate the curve at, or their count from 0 to 1. None uses every score.",
    "top_k": "A sample is correct if its class is among the top_k highest scores.",
    "average": '"micro" pools the classes, "macro" is their mean, "weighted" weighs by support, and None keeps each.',
    "multidim_average": '"global" gives one value, and "samplewise" gives one for each row.',
    "max_fpr": "Takes only the area up to this false positive rate, standardised so that chance is 0.5.",
    "normalize": 'Divides by the sum of each row ("true"), of each column ("pred") or of the matrix ("all").',
    "normalization": "With None, scores outside 0 to 1 are not turned into probabilities.",
    "weights": 'Weights each error by the "linear" or "quadratic" distance between the classes.',
    "n_bins": "The number of equal-width confidence bins.",
    "norm": 'Combines the bins\' gaps as their mean ("l1"), root mean square ("l2") or largest ("max").',
    "ignore_index": "A target value that marks padding, which is excluded.",
    "validate_args": "Accepted for compatibility with torchmetrics. Validation is cheap, and stays enabled.",
    "zero_division": "The value of a ratio whose denominator is 0.",
    "scores": 'Declares "probabilities", "logits" or "raw". By default it is inferred from the values.',
    "one_hot": "Whether a target in the shape of the scores is one-hot or soft. By default its values must prove it.",
    "class_dim": "The axis of the classes or labels, such as -1 for (B, T, C).",
    "on_invalid": 'With "wrong", a prediction that is NaN or not a class counts as incorrect. By default it raises.',
    "max_bytes": "Results are exact while the scores fit in this much memory, and binned after.",
    "kwargs": "`process_group` and `sync_on_compute`, as for any torchmetrics metric.",
}


def check_optional_choice(name: str, value: Any, *choices: str) -> Any:
    """Return `value` if it is one of `choices`, or None if it is None or "none". Raise otherwise."""
    return None if checks.check_choice(name, value, *choices, "none", None) == "none" else value


def add_keyword_parameters(signature: inspect.Signature, keywords: dict[str, Any]) -> inspect.Signature:
    """Return `signature` with those `keywords` that it lacks, as keyword-only parameters with defaults."""
    added_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in keywords.items()
        if name not in signature.parameters
    ]
    return signature.replace(
        parameters=sorted([*signature.parameters.values(), *added_parameters], key=lambda parameter: parameter.kind)
    )


def build_docstring(summary: str | None, signature: inspect.Signature) -> str:
    """Return a docstring with `summary` and a description of each parameter of `signature`."""
    lines = [
        f"    {name}: {ARGUMENT_DESCRIPTIONS[name]}" for name in signature.parameters if name in ARGUMENT_DESCRIPTIONS
    ]
    return "\n".join([inspect.cleandoc(summary or ""), "", "Args:", *lines])


def set_signature(function: Callable[..., Any], signature: inspect.Signature, name: str) -> Any:
    """Set the `signature` and the qualified `name` that `inspect` and `help()` show for `function`."""
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__qualname__, function.__name__ = name, name.rpartition(".")[2]
    return function


def bind_arguments(signature: inspect.Signature, name: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call by name, including the defaults of omitted parameters."""
    try:
        bound_arguments = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}() {error}") from None
    bound_arguments.apply_defaults()
    arguments = dict(bound_arguments.arguments)
    extra_keywords = arguments.pop("kwargs", {})
    return arguments | extra_keywords  # type: ignore[no-any-return]


class SignatureCopyingMetric(Adapter):
    """A metric of predictions against a target, for one task.

    A subclass with the name of a torchmetrics class gets its task from that name, and copies that class's signature and
    constants. Each argument becomes an attribute, which `_create_accumulators` reads.
    """

    task: ClassVar[str]
    _signature: ClassVar[inspect.Signature]

    # Defaults for classes whose signature lacks the argument.
    num_classes: Any = None
    num_labels: Any = None
    average: Any = None
    ignore_index: int | None = None
    validate_args = True
    scores: Any = None
    one_hot: bool | None = None
    class_dim = 1

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        name = cls.__name__
        if not (is_defined_in_streammetrics(cls) and name.lower().startswith(TASKS)):
            return
        torchmetrics_class = getattr(torchmetrics.classification, name)
        cls.task = next(task for task in TASKS if name.lower().startswith(task))
        cls._signature = add_keyword_parameters(
            inspect.signature(torchmetrics_class.__init__), cls._get_extra_keywords()
        )
        cls.__doc__ = build_docstring(cls.__mro__[1].__doc__, cls._signature)
        for constant in COPIED_CLASS_ATTRIBUTES:
            setattr(cls, constant, getattr(torchmetrics_class, constant))

        def initialize_metric(self: SignatureCopyingMetric, *args: Any, **kwargs: Any) -> None:
            SignatureCopyingMetric.__init__(self, *args, **kwargs)

        cls.__init__ = set_signature(initialize_metric, cls._signature, f"{name}.__init__")  # type: ignore[method-assign]

    @classmethod
    def _get_extra_keywords(cls) -> dict[str, Any]:
        """Return the keyword arguments that compat adds to torchmetrics' signature, and their defaults."""
        keywords: dict[str, Any] = {"scores": None}
        if cls.task != "multilabel":
            keywords["one_hot"] = None
        if cls.task != "binary":
            keywords["class_dim"] = 1
        return keywords

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = bind_arguments(self._signature, type(self).__name__, self, *args, **kwargs)
        if unknown_names := sorted(arguments.keys() - self._signature.parameters.keys() - BASE_METRIC_ARGUMENTS):
            raise ValueError(f"Unexpected keyword arguments: {', '.join(unknown_names)}.")
        settings = {name: value for name, value in arguments.items() if name not in {"self", *BASE_METRIC_ARGUMENTS}}
        for name, min_count in (("num_classes", 2), ("num_labels", 1)):
            if name in arguments:
                settings["num_classes"] = settings["num_labels"] = checks.check_integer(
                    name, arguments[name], min_count
                )
        vars(self).update(settings)
        super().__init__(
            self._create_accumulators(), **{name: arguments[name] for name in arguments.keys() & BASE_METRIC_ARGUMENTS}
        )

    def _get_input_options(self) -> dict[str, Any]:
        """Return the native accumulators' keyword arguments that describe the input format."""
        options: dict[str, Any] = {"ignore_index": self.ignore_index}
        if self.task != "multilabel":
            options["one_hot"] = self.one_hot
        if self.task != "binary":
            options |= {"classes": self.num_classes, "class_dim": self.class_dim}
        return options

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        """Validate the arguments, and create the accumulators for them."""
        raise NotImplementedError

    def _compute_functional_value(self, preds: Tensor, target: Tensor) -> Any:
        """Return the value of one batch, on its device, as torchmetrics' function does. The state is unchanged."""
        raise NotImplementedError
