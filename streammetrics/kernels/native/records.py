"""The records and constants by which Python and compiled code describe a batch to each other."""

import numpy as np

from streammetrics.kernels.spec import Array

DONE, REJECTED, NO_MEMORY, NO_DATA, LAUNCH_FAILED = range(5)  # the status of a compiled call
NO_MEMORY_MESSAGE = "Cannot allocate the scratch memory for one batch. Pass a smaller batch."
LAUNCH_FAILED_MESSAGE = (
    "The CUDA driver failed to launch a kernel, usually because an earlier kernel failed. "
    "Set CUDA_LAUNCH_BLOCKING=1 to find it."
)


def make_record_dtype(*names: str) -> "np.dtype[np.void]":
    return np.dtype([(name, np.int64) for name in names])


def make_records(dtype: "np.dtype[np.void]", *records: dict[str, int]) -> Array:
    """Return an array of `records`, with 0 in each missing field."""
    return np.array([[fields.get(name, 0) for name in dtype.names or ()] for fields in records], np.int64)
