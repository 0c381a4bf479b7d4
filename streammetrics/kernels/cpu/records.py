"""The records that describe a pipeline to compiled code, and that stages pass to each other."""

from streammetrics.kernels.native.records import make_record_dtype

# The arrays of a tile. Weights are float64, so they take two slots.
TRUTH, PREDICTED, WEIGHTS, GROUPS, RANKS, SLOT_COUNT = 0, 1, 2, 4, 5, 6
# Calibration has three more arrays, all in float64.
CONFIDENCES, LOSSES, ERRORS, CALIBRATION_SLOT_COUNT = range(SLOT_COUNT, SLOT_COUNT + 8, 2)
STORED_SCORES = -1  # as a slot: the stage writes to a row chunk

# One stage that reads an input.
READER = make_record_dtype(
    "function",
    "operand",
    "slot",  # where its output starts in a tile
    "out_size",  # bytes in one output value
    "per_sample",  # values that it reads for each sample
    "gather",  # address of a stage that first makes the values contiguous, or 0
    "stride",  # in elements, between samples
    "step",  # in elements, between classes or columns
    "size",  # class count, or bins per region
    "first",  # the label of class index 0, the shift of bins, or the ignored class of distributions
    "min_index",
    "ignore",
    "ignored_code",
    "constants",  # address of thresholds or of a lookup table
)

# A whole pipeline, and the geometry of a batch.
PLAN = make_record_dtype(
    "readers",  # address of the READERs
    "reader_count",
    "validator_count",  # the number of leading readers that can detect an invalid sample
    "operands",  # how many inputs there are
    "axes",  # address of the axes of samples
    "axis_count",
    "samples",
    "flags",
    "tile",  # samples in one tile
    "slots",  # arrays in one tile
    "columns",
    "gathered_values",  # the maximum that any reader gathers for one sample
    "sample_bytes",  # read for one sample, as a measure of work
    "stored_score_bytes",  # of one sample's scores in a row chunk, or 0 if the batch is counted
    "row_format_hash",  # the hash of a chunk's RowFormat
    "only_labels",  # whether reading costs less than sharing tiles between cores
    "supports_copies",  # whether the count stage can distribute samples over several copies of its table
    "validation_stage",  # addresses of functions
    "count_stage",
    "worker",
    "parallel_for",
    "thread_count",
    "forked",  # address of a flag
    "width",  # from here on, as in CountSpec
    "classes",
    "column_step",
    "table_size",
    "body_size",
    "size",
    "top_k",  # address of the values of k
    "top_k_count",
    "bins",  # of calibration
    "edges",  # address of the bins' lower edges
)

# Optimization hints for a count stage. The addresses are those of the next tile, in the order of the inputs.
HINTS = make_record_dtype("next_preds", "next_target", "next_weight", "next_groups", "copies")
