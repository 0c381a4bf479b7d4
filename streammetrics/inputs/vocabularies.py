"""The values that each argument of `update` accepts, given an accumulator's classes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from streammetrics.inputs.classes import Classes
from streammetrics.inputs.convert import IGNORED_NAME_CODE, NUMERIC_VOCABULARY, Vocabulary, convert_to_tensor
from streammetrics.kernels.spec import BatchLayout, CountSpec

LABEL_LISTS_FIX = (
    "Give one column of 0 or 1 for each label, and not lists of labels. "
    'For those, use Multilabel(..., targets="indices"). '
    "For curves, convert them with scikit-learn's MultiLabelBinarizer."
)


@dataclass
class Vocabularies:
    """The `Vocabulary` of each argument, built when it is first needed."""

    spec: CountSpec
    classes: Classes  # the classes of the target
    ignore_name: str | None = None
    group_names: Classes | None = None
    columns: Classes | None = None  # the labels of a multilabel spec
    resizes_scores: bool = False  # to the target's height and width

    @cached_property
    def preds(self) -> Vocabulary:
        requires_scores = self.spec.threshold_spec and not self.spec.threshold_spec.accepts_labels
        vocabulary = self.weight if requires_scores else self.target
        return vocabulary._replace(accepts_any_prediction=self.spec.unanswered)

    @cached_property
    def target(self) -> Vocabulary:
        ignore_index = self.spec.target.ignore
        names: dict[Any, int] = self.classes.positions if self.classes.has_names else {}
        if names and ignore_index is not None:
            names = {str(ignore_index): ignore_index} | names  # NumPy stringifies it in an array of names.
        if self.ignore_name is not None and ignore_index is not None:
            names = names | {self.ignore_name: ignore_index}
        vocabulary = Vocabulary(names, self.spec.target.boolean_labels, self.weight.columns, self.classes)
        return vocabulary._replace(ragged_fix=LABEL_LISTS_FIX) if self.spec.columns else vocabulary

    @cached_property
    def weight(self) -> Vocabulary:
        has_class_columns = self.spec.class_dim in (1, -1)  # Otherwise a table's columns are samples.
        return Vocabulary(columns=self.columns or self.classes) if has_class_columns else NUMERIC_VOCABULARY

    @cached_property
    def groups(self) -> Vocabulary:
        groups = self.group_names
        if groups is None:
            return NUMERIC_VOCABULARY
        return Vocabulary(
            groups.positions if groups.has_names else {}, groups.to_labels().boolean_labels, classes=groups
        )

    def check_numeric_labels(self, inputs: tuple[Any, ...], layout: BatchLayout) -> bool:
        """Raise if a number in `inputs` (preds, target, weight, groups) could be a class name or a class index.

        The operands of `layout` identify the arguments that hold labels. Return whether the result holds for every
        batch with this layout, so that its plan can be cached. It does not if integers are rejected, because they are
        indistinguishable from encoded names.
        """
        if self.spec.target.min_index < 0:  # The inputs are internal class indices and codes, not user labels.
            return True
        is_reusable = True
        for argument, value, operand, classes in (
            ("preds", inputs[0], layout.preds, self.classes),
            ("target", inputs[1], layout.target, self.classes),
            ("groups", inputs[3], layout.groups, self.group_names),
        ):
            if classes and classes.numerals and operand and operand.labels and operand.dtype != torch.bool:
                reject_ambiguous_numbers(value, argument, getattr(self, argument), classes)
                is_reusable &= not classes.has_numeral_conflict
        return is_reusable


def reject_ambiguous_numbers(value: Any, argument: str, vocabulary: Vocabulary, classes: Classes) -> None:
    # Map every name to one code, so that any other value was passed as a number.
    masked_names = dict.fromkeys(vocabulary.names, IGNORED_NAME_CODE)
    tensor = convert_to_tensor(
        value, argument, vocabulary._replace(names=masked_names, booleans=(IGNORED_NAME_CODE, IGNORED_NAME_CODE))
    )
    if tensor.is_cpu or classes.has_numeral_conflict:  # Unambiguous indices do not justify a device synchronization.
        for number in np.unique(tensor.detach().cpu().double().numpy()).tolist():
            classes.check_unambiguous_label(int(number) if number % 1 == 0 else number, argument)
