"""`update()` on inputs of over 100 MB, as a fraction of the device's measured read bandwidth."""

import torch

import streammetrics as sm
from benchmarks.timing import format_microseconds, print_table, time_interleaved
from benchmarks.updates import make_cycling_call, make_label_pairs, make_logits, make_probabilities

REFERENCE_BYTES = 2**31
COPY_COUNT = 2  # The copies alternate, so that no input is still in the cache.


def make_inputs(device):
    """Yields a name, an accumulator and a batch."""
    bfloat16 = torch.bfloat16
    for shape, dtype in (((8192, 128_256), bfloat16), ((2048, 50_257), bfloat16), ((50_000, 1000), torch.float32)):
        inputs = make_logits(*shape, dtype=dtype, device=device)
        yield inputs.name, inputs.make_accumulator(), inputs[3:]
    inputs = make_logits(4_000_000, 10, device=device)
    yield inputs.name, inputs.make_accumulator(), inputs[3:]
    for shape, dtype in (
        ((8, 19, 512, 1024), torch.float32),
        ((8, 19, 512, 1024), bfloat16),
        ((8, 150, 256, 256), bfloat16),
    ):
        inputs = make_logits(*shape, dtype=dtype, device=device)
        yield inputs.name, inputs.make_accumulator(), inputs[3:]
        channels_last = inputs.preds.contiguous(memory_format=torch.channels_last)
        yield f"{inputs.name}, channels last", inputs.make_accumulator(), (channels_last, inputs.target)
    for class_count in (19, 150):
        inputs = make_label_pairs(2**24, class_count, device)
        yield inputs.name, inputs.make_accumulator(), inputs[3:]
    for shape in ((2**24,), (200_000, 100)):
        inputs = make_probabilities(*shape, device=device)
        yield inputs.name, inputs.make_accumulator(), inputs[3:]
    yield "Mean of 67,108,864", sm.Mean(), (torch.rand(2**26, device=device),)


def main(device, rng):
    reference = torch.rand(REFERENCE_BYTES // 4, device=device)
    bandwidth = REFERENCE_BYTES / time_interleaved({"read": reference.sum}, device)["read"]
    rows = []
    for name, metric, batch in make_inputs(device):
        batches = [[tensor.clone() for tensor in batch] for _ in range(COPY_COUNT)]
        seconds = time_interleaved({"ours": make_cycling_call(metric.update, batches)}, device)["ours"]
        byte_count, dtype = sum(tensor.nbytes for tensor in batch), str(batch[0].dtype).removeprefix("torch.")
        fraction = byte_count / seconds / bandwidth
        rows.append([name, dtype, f"{byte_count / 1e6:,.0f}", format_microseconds(seconds), f"{fraction:.0%}"])
    title = f"Large inputs. A sum() of 2 GiB reads {bandwidth / 1e9:,.0f} GB/s"
    print_table(title, ["input", "dtype", "MB", "ours, µs", "of that bandwidth"], rows)
