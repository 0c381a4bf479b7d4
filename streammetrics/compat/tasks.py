"""torchmetrics' wrappers that pick a class by `task=`."""

import inspect
from typing import Any, ClassVar

import torchmetrics.classification
from torchmetrics.utilities.enums import ClassificationTask, ClassificationTaskNoBinary, ClassificationTaskNoMultilabel

from streammetrics.compat import calibrated, matrices, ranked, scores
from streammetrics.compat.base import Adapter, is_defined_in_streammetrics
from streammetrics.compat.signatures import (
    TASKS,
    SignatureCopyingMetric,
    bind_arguments,
    build_docstring,
    set_signature,
)

# Arguments that only some tasks use. They are ignored elsewhere, since task-generic code passes them all.
TASK_SPECIFIC_ARGUMENTS = {"threshold", "num_classes", "num_labels", "average"}
TASK_CLASSES_BY_NAME = vars(scores) | vars(matrices) | vars(ranked) | vars(calibrated)


class TaskWrapper(Adapter):
    """A subclass named `X` constructs `BinaryX`, `MulticlassX` or `MultilabelX`, from torchmetrics' `X` arguments."""

    _task_classes: ClassVar[dict[str, type[SignatureCopyingMetric]]]
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_defined_in_streammetrics(cls):
            return
        name = cls.__name__
        cls._task_classes = {
            task: TASK_CLASSES_BY_NAME[task.title() + name]
            for task in TASKS
            if task.title() + name in TASK_CLASSES_BY_NAME
        }
        cls._signature = inspect.signature(getattr(torchmetrics.classification, name).__new__)
        class_names = " or ".join(f"`{task_class.__name__}`" for task_class in cls._task_classes.values())
        cls.__doc__ = build_docstring(
            f"Creates {class_names}, selected by `task`. Forwards other keywords.", cls._signature
        )

        def create_metric(wrapper_class: type[TaskWrapper], *args: Any, **kwargs: Any) -> Any:
            return TaskWrapper.__new__(wrapper_class, *args, **kwargs)

        cls.__new__ = staticmethod(set_signature(create_metric, cls._signature, f"{name}.__new__"))  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        arguments = bind_arguments(cls._signature, cls.__name__, cls, *args, **kwargs)
        del arguments["cls"]
        return cls._create_task_metric(arguments, cls._signature)

    @classmethod
    def _create_task_metric(cls, arguments: dict[str, Any], signature: inspect.Signature) -> SignatureCopyingMetric:
        """Create the task's metric. `arguments` are bound to `signature`, whose defaults show which the user set."""
        task_enum: Any = ClassificationTask  # The enums provide torchmetrics' task names and error message.
        if len(cls._task_classes) < len(TASKS):
            task_enum = ClassificationTaskNoMultilabel if "binary" in cls._task_classes else ClassificationTaskNoBinary
        task_class = cls._task_classes[task_enum.from_str(arguments.pop("task")).value]
        for name in arguments.keys() & signature.parameters.keys() - task_class._signature.parameters.keys():
            if (value := arguments.pop(name)) != signature.parameters[
                name
            ].default and name not in TASK_SPECIFIC_ARGUMENTS:
                raise ValueError(f"{name}={value!r} is not supported by {task_class.__name__}.")
        return task_class(**arguments)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Never called, since the constructor returns another class."""
        raise NotImplementedError

    def compute(self) -> Any:
        """Never called, since the constructor returns another class."""
        raise NotImplementedError


class AUROC(TaskWrapper): ...


class Accuracy(TaskWrapper): ...


class AveragePrecision(TaskWrapper): ...


class CalibrationError(TaskWrapper): ...


class CohenKappa(TaskWrapper): ...


class ConfusionMatrix(TaskWrapper): ...


class ExactMatch(TaskWrapper): ...


class F1Score(TaskWrapper): ...


class FBetaScore(TaskWrapper): ...


class HammingDistance(TaskWrapper): ...


class JaccardIndex(TaskWrapper): ...


class MatthewsCorrCoef(TaskWrapper): ...


class NegativePredictiveValue(TaskWrapper): ...


class Precision(TaskWrapper): ...


class PrecisionRecallCurve(TaskWrapper): ...


class ROC(TaskWrapper): ...


class Recall(TaskWrapper): ...


class Specificity(TaskWrapper): ...


class StatScores(TaskWrapper): ...
