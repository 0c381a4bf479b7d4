"""Registers the removed modules and internal classes that results pickled in format 1 reference."""

import sys
from collections import namedtuple
from types import ModuleType, SimpleNamespace

from streammetrics.inputs.classes import Classes
from streammetrics.inputs.errors import InvalidSamplesError
from streammetrics.kernels.spec import Bins
from streammetrics.results.classification import BinaryResult, ClassScores, MultilabelResult, Result
from streammetrics.results.curves import CurvesResult, PRCurve, ROCCurve
from streammetrics.results.report import Report

Setup = namedtuple("Setup", "classes ignored matrix top_k per_sample whole_rows")
CurvesSetup = namedtuple("CurvesSetup", "classes ignored scores bins columns")
State = namedtuple("State", "counts kept")
Counts = type("Counts", (SimpleNamespace,), {})

LEGACY_MODULES: dict[str, list[type]] = {
    "classes": [Classes],
    "curves.result": [CurvesResult, CurvesSetup, PRCurve, ROCCurve],
    "faults": [InvalidSamplesError],
    "formulas": [Counts],
    "kernels.job": [Bins],
    "report": [Report],
    "result": [BinaryResult, ClassScores, MultilabelResult, Result, Setup],
    "state": [State],
}

for name, classes in LEGACY_MODULES.items():
    module = sys.modules[f"streammetrics.{name}"] = ModuleType(f"streammetrics.{name}")
    for legacy_class in classes:
        setattr(module, legacy_class.__name__, legacy_class)
