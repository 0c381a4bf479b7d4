"""Ignite: any accumulator as a metric to attach to an engine."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from ignite.engine import Engine
from ignite.metrics import Metric

from streammetrics.core.accumulator import Accumulator
from streammetrics.results.flat import flatten_scores

R = TypeVar("R")


def _return_output(output: Any) -> Any:
    return output


def _zip_tasks(preds: Mapping[str, Any], targets: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (preds.get(name), target) for name, target in targets.items()}


class IgniteMetric(Metric, Generic[R]):
    """Reports an accumulator's scores over all ranks.

    Each score goes into `engine.state.metrics` under its own key, and the dict of them under the attached name.
    If that name is one of the keys, as in `attach(engine, "f1")`, it holds that score.

    Args:
        accumulator: What to count. The metric counts into a copy, `metric.accumulator`.
        score: Makes the number or dict to report from the result. By default it is `to_dict()`.
        output_transform: Makes the engine's output into `(preds, target)`, with perhaps a dict of keywords as a
            third item. Or into a dict with "y_pred" and "y", whose other keys feed a collection's means.
            For several tasks, `preds` and `target` are dicts by member name, or the output is a dict of tuples.

    >>> import streammetrics as sm
    >>> engine = Engine(lambda engine, batch: batch)
    >>> IgniteMetric(sm.Binary()).attach(engine, "recall")
    >>> engine.run([([0.9, 0.2], [1, 1])]).metrics["recall"]
    0.5
    """

    def __init__(
        self,
        accumulator: Accumulator[R],
        score: Callable[[R], Any] | None = None,
        output_transform: Callable[[Any], Any] = _return_output,
    ) -> None:
        self.accumulator, self._score, self._transform = copy.copy(accumulator), score, output_transform
        super().__init__(self._to_arguments, skip_unrolling=True)

    def _to_arguments(self, output: Any) -> Any:
        """Convert a dict `output` to a tuple with keywords, since Ignite would retain only "y_pred" and "y"."""
        output = self._transform(output)
        definition = self.accumulator._definition
        if isinstance(output, tuple | list) and len(output) in (2, 3) and all(map(self._is_by_task, output[:2])):
            return (dict(*output[2:]) | _zip_tasks(*output[:2]),)
        if not isinstance(output, Mapping):
            return output
        keywords = {name: output[name] for name in definition.keywords | definition.member_names if name in output}
        if not {"y_pred", "y"} <= output.keys():
            return (keywords,) if keywords else output
        preds, target = output["y_pred"], output["y"]
        keywords = {
            name: value for name, value in keywords.items() if name in definition.keywords or type(value) is tuple
        }
        if self._is_by_task(preds) and self._is_by_task(target):
            return (keywords | _zip_tasks(preds, target),)
        return preds, target, keywords

    def _is_by_task(self, value: Any) -> bool:
        return (
            isinstance(value, Mapping) and bool(value) and self.accumulator._definition.member_names.issuperset(value)
        )

    def reset(self) -> None:
        self.accumulator.reset()

    def update(self, output: Any) -> None:
        if not isinstance(output, tuple | list):  # A mean takes one value, such as a trainer's loss.
            output = (output,)
        arguments, keywords = (output[:-1], output[-1]) if isinstance(output[-1], Mapping) else (output, {})
        self.accumulator.update(*arguments, **keywords)

    def compute(self) -> Any:
        result = self.accumulator.compute()
        return self._score(result) if self._score else flatten_scores(result)

    def completed(self, engine: Engine, name: str) -> None:
        value = self.compute()
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        engine.state.metrics[name] = value
        if isinstance(value, Mapping):
            engine.state.metrics.update(value)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The total. As with Ignite's own metrics, every rank must call it."""
        return OrderedDict(self.accumulator.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.accumulator.load_state_dict(state_dict)
