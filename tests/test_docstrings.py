"""Every public class, argument and member has a docstring, and the doctests pass."""

import doctest
import inspect

import pytest
import torch

import streammetrics as sm

PUBLIC_CLASSES = [getattr(sm, name) for name in sm.__all__ if inspect.isclass(getattr(sm, name))]
parametrize_public_classes = pytest.mark.parametrize(
    "public_class", PUBLIC_CLASSES, ids=lambda public_class: public_class.__name__
)


@parametrize_public_classes
def test_class_doctests_pass(public_class):
    namespace = {"sm": sm, "torch": torch, public_class.__name__: public_class}
    example = doctest.DocTestParser().get_doctest(
        vars(public_class)["__doc__"], namespace, public_class.__name__, None, 0
    )
    assert example.examples or issubclass(public_class, Exception | tuple)
    assert doctest.DocTestRunner().run(example).failed == 0


@parametrize_public_classes
def test_arguments_and_members_are_documented(public_class):
    if issubclass(public_class, sm.Accumulator) and public_class is not sm.Accumulator:
        arguments = list(inspect.signature(public_class.__init__).parameters)[1:]
        assert [name for name in arguments if f"{name}:" not in public_class.__doc__] == []
    members = [
        name for name in dir(public_class) if not name.startswith("_") and name not in {*dir(dict), *dir(Exception)}
    ]
    members = [name for name in members if f"{name}:" not in public_class.__doc__]
    assert [name for name in members if not inspect.getdoc(getattr(public_class, name))] == []


@pytest.mark.parametrize(
    ("torchmetrics_call", "error_type", "hint_pattern"),
    [
        (lambda: sm.Accuracy, AttributeError, "Multiclass.*streammetrics.compat"),
        (lambda: sm.Binary()([1], [1]), TypeError, r"update\(preds, target\)"),
        (lambda: sm.Binary().to("cpu"), AttributeError, "follows the device"),
    ],
)
def test_torchmetrics_api_usage_raises_with_hint(torchmetrics_call, error_type, hint_pattern):
    with pytest.raises(error_type, match=hint_pattern):
        torchmetrics_call()
