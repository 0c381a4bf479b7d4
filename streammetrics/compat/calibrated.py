"""The calibration error, under torchmetrics' names."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.calibration import BinaryCalibration, MulticlassCalibration
from streammetrics.compat.score_type_detection import ScoreTypeDetectingMetric
from streammetrics.core.accumulator import Accumulator
from streammetrics.inputs import checks


class _CalibrationError(ScoreTypeDetectingMetric):
    """The gap between confidence and accuracy, over bins of confidence."""

    n_bins = 15
    norm = "l1"

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        checks.check_choice("norm", self.norm, "l1", "l2", "max")
        accumulator_class = BinaryCalibration if self.task == "binary" else MulticlassCalibration
        return self._create_score_type_accumulators(
            accumulator_class, bins=checks.check_integer("n_bins", self.n_bins, 1)
        )

    def _compute_value(self, result: Any, device: torch.device) -> Tensor:
        bins = result._describe_bins(result._by_bin)
        return self._to_tensor(np.float64(result._compute_ece(bins, self.norm)), device)


class BinaryCalibrationError(_CalibrationError): ...


class MulticlassCalibrationError(_CalibrationError): ...
