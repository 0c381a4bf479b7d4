"""torchmetrics' classification metrics. Names in `__all__` are reimplemented, and the rest resolve to torchmetrics."""

# ruff: noqa: I001, RUF022
import torchmetrics.classification

from streammetrics.compat import module_aliases
from streammetrics.compat.calibrated import (
    BinaryCalibrationError, MulticlassCalibrationError,
)  # fmt: skip
from streammetrics.compat.matrices import (
    BinaryCohenKappa, BinaryConfusionMatrix, BinaryMatthewsCorrCoef, MulticlassCohenKappa, MulticlassConfusionMatrix,
    MulticlassMatthewsCorrCoef, MultilabelConfusionMatrix, MultilabelMatthewsCorrCoef,
)  # fmt: skip
from streammetrics.compat.ranked import (
    BinaryAUROC, BinaryAveragePrecision, BinaryPrecisionRecallCurve, BinaryROC, MulticlassAUROC,
    MulticlassAveragePrecision, MulticlassPrecisionRecallCurve, MulticlassROC, MultilabelAUROC,
    MultilabelAveragePrecision, MultilabelPrecisionRecallCurve, MultilabelROC,
)  # fmt: skip
from streammetrics.compat.scores import (
    BinaryAccuracy, BinaryF1Score, BinaryFBetaScore, BinaryHammingDistance, BinaryJaccardIndex,
    BinaryNegativePredictiveValue, BinaryPrecision, BinaryRecall, BinarySpecificity, BinaryStatScores,
    MulticlassAccuracy, MulticlassExactMatch, MulticlassF1Score, MulticlassFBetaScore, MulticlassHammingDistance,
    MulticlassJaccardIndex, MulticlassNegativePredictiveValue, MulticlassPrecision, MulticlassRecall,
    MulticlassSpecificity, MulticlassStatScores, MultilabelAccuracy, MultilabelExactMatch, MultilabelF1Score,
    MultilabelFBetaScore, MultilabelHammingDistance, MultilabelJaccardIndex, MultilabelNegativePredictiveValue,
    MultilabelPrecision, MultilabelRecall, MultilabelSpecificity, MultilabelStatScores,
)  # fmt: skip
from streammetrics.compat.tasks import (
    AUROC, Accuracy, AveragePrecision, CalibrationError, CohenKappa, ConfusionMatrix, ExactMatch, F1Score, FBetaScore,
    HammingDistance, JaccardIndex, MatthewsCorrCoef, NegativePredictiveValue, Precision, PrecisionRecallCurve, ROC,
    Recall, Specificity, StatScores,
)  # fmt: skip

__all__ = [
    "AUROC", "Accuracy", "AveragePrecision", "BinaryAUROC", "BinaryAccuracy", "BinaryAveragePrecision",
    "BinaryCalibrationError", "BinaryCohenKappa", "BinaryConfusionMatrix", "BinaryF1Score", "BinaryFBetaScore",
    "BinaryHammingDistance", "BinaryJaccardIndex", "BinaryMatthewsCorrCoef", "BinaryNegativePredictiveValue",
    "BinaryPrecision", "BinaryPrecisionRecallCurve", "BinaryROC", "BinaryRecall", "BinarySpecificity",
    "BinaryStatScores", "CalibrationError", "CohenKappa", "ConfusionMatrix", "ExactMatch", "F1Score", "FBetaScore",
    "HammingDistance", "JaccardIndex", "MatthewsCorrCoef", "MulticlassAUROC", "MulticlassAccuracy",
    "MulticlassAveragePrecision", "MulticlassCalibrationError", "MulticlassCohenKappa", "MulticlassConfusionMatrix",
    "MulticlassExactMatch", "MulticlassF1Score", "MulticlassFBetaScore", "MulticlassHammingDistance",
    "MulticlassJaccardIndex", "MulticlassMatthewsCorrCoef", "MulticlassNegativePredictiveValue", "MulticlassPrecision",
    "MulticlassPrecisionRecallCurve", "MulticlassROC", "MulticlassRecall", "MulticlassSpecificity",
    "MulticlassStatScores", "MultilabelAUROC", "MultilabelAccuracy", "MultilabelAveragePrecision",
    "MultilabelConfusionMatrix", "MultilabelExactMatch", "MultilabelF1Score", "MultilabelFBetaScore",
    "MultilabelHammingDistance", "MultilabelJaccardIndex", "MultilabelMatthewsCorrCoef",
    "MultilabelNegativePredictiveValue", "MultilabelPrecision", "MultilabelPrecisionRecallCurve", "MultilabelROC",
    "MultilabelRecall", "MultilabelSpecificity", "MultilabelStatScores", "NegativePredictiveValue", "Precision",
    "PrecisionRecallCurve", "ROC", "Recall", "Specificity", "StatScores",
]  # fmt: skip

for _name in __all__:
    module_aliases.register_replacement(getattr(torchmetrics.classification, _name), globals()[_name])

__getattr__ = module_aliases.make_fallback_getattr("torchmetrics.classification")
