"""torchmetrics' functions. Those of compat's classes are reimplemented, and the rest resolve to torchmetrics."""

from streammetrics.compat.functional import classification as classification
from streammetrics.compat.module_aliases import make_fallback_getattr

globals().update(classification.COMPAT_FUNCTIONS)
__getattr__ = make_fallback_getattr("torchmetrics.functional")
