"""The only check for the private attributes of `torchmetrics.Metric`.

compat writes them directly, to skip torchmetrics' wrappers. If any is missing, every metric uses the public API, as a
user's subclass does, which is slower and gives the same values.
"""

import torchmetrics

RESET_ATTRIBUTES = {"_update_count", "_forward_cache", "_computed", "_cache", "_is_synced"}  # set by every reset()
STATE_REGISTRIES = {"_defaults", "_persistent", "_reductions"}
MODULE_ATTRIBUTES = {"_modules", "_forward_hooks", "_forward_pre_hooks"}
WRAPPER_METHODS = {"_wrap_update", "_wrap_compute"}

HAS_KNOWN_INTERNALS = {*RESET_ATTRIBUTES, *STATE_REGISTRIES, *MODULE_ATTRIBUTES, *WRAPPER_METHODS} <= {
    *vars(torchmetrics.SumMetric()),
    *vars(torchmetrics.Metric),
}
