"""Benchmarks the remaining public features against the fastest library with the same feature."""

import copy
import warnings

import numpy as np
import pandas as pd
import torch
import torchmetrics
from seqeval.metrics import f1_score as seqeval_f1
from sklearn import metrics as sk
from torcheval import metrics as te
from torchmetrics import classification as tm
from torchmetrics.segmentation import DiceScore

import streammetrics as sm
from benchmarks.peers import make_f1_metrics
from benchmarks.timing import check_agreement, format_microseconds, format_ratio, print_table, time_interleaved
from benchmarks.updates import format_shape, make_label_pairs, make_logits, make_probabilities, make_standard_inputs
from streammetrics import compat

NO_VALIDATION = {"validate_args": False}


def make_update_job(
    name, own_metric, batch, peers, make_peer_batch=None, get_score=lambda result: result.f1(), **keywords
):
    """Return a job that times `update`. `make_peer_batch` converts `batch` for the peers, if they need it."""
    make_peer_batch = make_peer_batch or (lambda: batch)
    own_metric.update(*batch, **keywords)
    for peer in peers.values():
        peer.update(*make_peer_batch())
    check_agreement(
        name, {"ours": get_score(own_metric.compute())} | {library: peer.compute() for library, peer in peers.items()}
    )
    calls = {library: lambda peer=peer: peer.update(*make_peer_batch()) for library, peer in peers.items()}
    return name, lambda: own_metric.update(*batch, **keywords), calls


def make_compute_job(name, own_call, peers, tolerance=1e-5):
    """Return a job in which each call computes a score, after checking that the scores agree."""
    check_agreement(name, {"ours": own_call()} | {library: call() for library, call in peers.items()}, tolerance)
    return name, own_call, peers


def compute_single_batch(metric, *batch, **keywords):
    metric.reset()
    metric.update(*batch, **keywords)
    return metric.compute()


def make_fastest_peers(task, class_count, **options):
    """Return the peers that can be fastest: those with input validation disabled."""
    peers = make_f1_metrics(task, class_count, **options)
    return {name: peer for name, peer in peers.items() if name not in {"torchmetrics", "ignite"}}


def make_container_jobs(row_count):
    inputs = make_label_pairs(row_count, 10)
    names = np.array([f"class {index}" for index in range(10)], object)
    converters = {
        "NumPy": (np.array, torch.from_numpy),
        "pandas": (pd.Series, lambda values: torch.tensor(values.to_numpy())),
    }
    for container_name, (to_container, convert) in (converters | {"lists": (np.ndarray.tolist, torch.tensor)}).items():
        batch = [to_container(values.numpy()) for values in inputs[3:]]
        yield make_update_job(
            f"{container_name}, {row_count:,} labels",
            sm.Multiclass(10),
            batch,
            make_fastest_peers("multiclass", 10),
            lambda batch=batch, convert=convert: map(convert, batch),
        )
    for container_name, to_container in (
        ("list", list),
        ("pandas", pd.Series),
        ("NumPy", lambda values: values.astype(str)),
    ):
        preds, target = (to_container(names[values.numpy()]) for values in inputs[3:])
        metric = sm.Multiclass(names)
        yield make_compute_job(
            f"{container_name} of {row_count:,} names",
            lambda: compute_single_batch(metric, preds, target).f1(),
            {"scikit-learn": lambda: sk.f1_score(target, preds, average="macro")},
        )


def make_dtype_and_layout_jobs(row_count):
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        for inputs in (make_logits(row_count, 37, dtype=dtype), make_probabilities(row_count, dtype=dtype)):
            yield make_update_job(
                f"{inputs.name}, {str(dtype)[6:]}",
                inputs.make_accumulator(),
                inputs[3:],
                make_fastest_peers(inputs.task, inputs.class_count),
            )
    inputs = make_label_pairs(row_count, 10)
    for dtype in (torch.uint8, torch.int32):
        batch = [tensor.to(dtype) for tensor in inputs[3:]]
        yield make_update_job(
            f"{inputs.name}, {str(dtype)[6:]}",
            inputs.make_accumulator(),
            batch,
            make_fastest_peers("multiclass", 10),
            lambda batch=batch: (tensor.long() for tensor in batch),
        )
    inputs = make_probabilities(row_count, 14)
    yield make_update_job(
        f"{inputs.name}, bool",
        inputs.make_accumulator(),
        (inputs.preds > 0.5, inputs.target.bool()),
        make_fastest_peers("multilabel", 14),
    )
    yield make_update_job(
        f"{inputs.name}, by columns",
        inputs.make_accumulator(),
        [tensor.T.contiguous().T for tensor in inputs[3:]],
        make_fastest_peers("multilabel", 14),
    )
    yield make_update_job(
        f"one column of {format_shape(row_count, 14)}",
        sm.Binary(),
        [tensor[:, 3] for tensor in inputs[3:]],
        make_fastest_peers("binary", 2),
    )
    inputs = make_logits(row_count, 40)
    yield make_update_job(
        f"{inputs.name}, every other row",
        inputs.make_accumulator(),
        [tensor[::2] for tensor in inputs[3:]],
        make_fastest_peers("multiclass", 40),
    )
    yield make_update_job(
        f"{inputs.name}, transposed",
        inputs.make_accumulator(),
        (inputs.preds.T.contiguous().T, inputs.target),
        make_fastest_peers("multiclass", 40),
    )
    side_length = max(4, int((row_count / 4) ** 0.5))
    inputs = make_logits(4, 19, side_length, side_length)
    channels_last = inputs.preds.contiguous(memory_format=torch.channels_last)
    yield make_update_job(
        f"{inputs.name}, channels last",
        inputs.make_accumulator(),
        (channels_last, inputs.target),
        make_fastest_peers("multiclass", 19),
    )
    inputs = make_probabilities(4, 5, side_length, side_length)._replace(class_count=5)
    yield make_update_job(inputs.name, inputs.make_accumulator(), inputs[3:], make_fastest_peers("multilabel", 5))
    inputs = make_logits(8, 301, row_count // 64 + 2)
    tokens, target = inputs.preds.movedim(1, -1).contiguous()[:, :-1], inputs.target[:, 1:]
    yield make_update_job(
        f"shifted tokens {format_shape(*tokens.shape)}",
        inputs.make_accumulator(class_dim=-1),
        (tokens, target),
        make_fastest_peers("multiclass", 301),
        lambda: (tokens.flatten(0, 1), target.flatten()),
    )


def make_option_jobs(row_count):
    for class_count in (2, 5, 100, 3000, 250_000):
        inputs = make_logits(max(2, min(row_count, row_count * 200 // class_count)), class_count)
        yield make_update_job(
            inputs.name, inputs.make_accumulator(), inputs[3:], make_fastest_peers("multiclass", class_count)
        )
    for class_count in (2, 1000, 250_000):
        inputs = make_label_pairs(row_count, class_count)
        yield make_update_job(
            inputs.name, inputs.make_accumulator(), inputs[3:], make_fastest_peers("multiclass", class_count)
        )
    for class_count in (3, 2000):
        inputs = make_probabilities(max(2, min(row_count, row_count * 20 // class_count)), class_count)
        yield make_update_job(
            inputs.name, inputs.make_accumulator(), inputs[3:], make_fastest_peers("multilabel", class_count)
        )
    inputs, is_dominant = make_label_pairs(row_count, 10), torch.rand(row_count) < 0.98
    yield make_update_job(
        f"{row_count:,} labels, one dominant",
        inputs.make_accumulator(),
        [tensor * ~is_dominant for tensor in inputs[3:]],
        make_fastest_peers("multiclass", 10),
    )
    weight, metric = torch.rand(row_count), inputs.make_accumulator()
    reference = {
        "scikit-learn": lambda: sk.f1_score(inputs.target, inputs.preds, average="macro", sample_weight=weight)
    }
    yield make_compute_job(
        f"{row_count:,} labels, weighted",
        lambda: compute_single_batch(metric, *inputs[3:], weight=weight).f1(),
        reference,
    )
    inputs = make_logits(row_count, 100)
    masked_target = inputs.target.where(torch.rand(row_count) < 0.5, -100)
    peers = make_fastest_peers("multiclass", 100, ignore_index=-100)
    yield make_update_job(
        f"{inputs.name}, half ignored", inputs.make_accumulator(), (inputs.preds, masked_target), peers
    )
    for inputs in (inputs, make_logits(max(2, row_count // 10), 1000)):  # noqa: B020
        peers = {
            "torcheval": te.MulticlassAccuracy(k=5),
            "torchmetrics": tm.MulticlassAccuracy(inputs.class_count, 5, "micro", **NO_VALIDATION),
        }
        yield make_update_job(
            f"{inputs.name}, top 5",
            inputs.make_accumulator(top_k=5),
            inputs[3:],
            peers,
            get_score=lambda result: result.accuracy(5),
        )


def make_result_jobs(_):
    for class_count in (10, 1000):
        inputs = make_label_pairs(20 * class_count, class_count)
        own_metric, torcheval_metric = (
            inputs.make_accumulator(),
            te.MulticlassF1Score(num_classes=class_count, average="macro"),
        )
        torchmetrics_metric = tm.MulticlassF1Score(class_count, compute_with_cache=False)
        for metric in (own_metric, torcheval_metric, torchmetrics_metric):
            metric.update(*inputs[3:])
        torchmetrics_metric.persistent(True)
        other, other_torcheval, other_torchmetrics = map(
            copy.deepcopy, (own_metric, torcheval_metric, torchmetrics_metric)
        )
        yield make_compute_job(
            f"compute().f1(), {class_count:,} classes",
            lambda: own_metric.compute().f1(),
            {"torcheval": torcheval_metric.compute, "torchmetrics": torchmetrics_metric.compute},
        )
        report = {"scikit-learn": lambda: sk.classification_report(inputs.target, inputs.preds, zero_division=0)}
        yield f"report(), {class_count:,} classes", lambda: own_metric.compute().report(), report
        yield (
            f"merge(), {class_count:,} classes",
            lambda: own_metric.merge(other),
            {
                "torcheval": lambda: torcheval_metric.merge_state([other_torcheval]),
                "torchmetrics": lambda: torchmetrics_metric.merge_state(other_torchmetrics),
            },
        )
        yield (
            f"state_dict(), {class_count:,} classes",
            own_metric.state_dict,
            {"torcheval": torcheval_metric.state_dict, "torchmetrics": torchmetrics_metric.state_dict},
        )


def make_curve_jobs(row_count):
    def run_epoch(metric, inputs):
        metric.reset()
        for batch in zip(*(tensor.chunk(8) for tensor in inputs[3:]), strict=True):
            metric.update(*batch)
        return metric.compute()

    cases = [
        (
            make_probabilities(row_count * 10),
            sm.BinaryCurves(),
            te.BinaryAUPRC(),
            tm.BinaryAveragePrecision(**NO_VALIDATION),
        ),
        (
            make_probabilities(row_count, 14),
            sm.MultilabelCurves(14),
            te.MultilabelAUPRC(num_labels=14),
            tm.MultilabelAveragePrecision(14, **NO_VALIDATION),
        ),
        (
            make_logits(row_count, 10),
            sm.MulticlassCurves(10),
            te.MulticlassAUPRC(num_classes=10),
            tm.MulticlassAveragePrecision(10, **NO_VALIDATION),
        ),
    ]
    for inputs, own_metric, *peers in cases:
        inputs = inputs._replace(preds=inputs.preds.softmax(1)) if inputs.task == "multiclass" else inputs
        calls = {
            library: lambda peer=peer: run_epoch(peer, inputs)
            for library, peer in zip(("torcheval", "torchmetrics"), peers, strict=True)
        }
        yield make_compute_job(
            f"exact AP in 8 batches, {inputs.name}", lambda: run_epoch(own_metric, inputs).average_precision(), calls
        )
    inputs, own_metric = cases[0][0], sm.BinaryCurves(max_bytes=4 * 2**20)
    result = run_epoch(sm.BinaryCurves(), inputs)
    yield (
        f"pr_curve(), {inputs.name}",
        result.pr_curve,
        {
            "scikit-learn": lambda: sk.precision_recall_curve(inputs.target, inputs.preds),
            "torcheval": lambda: te.functional.binary_precision_recall_curve(*inputs[3:]),
        },
    )
    own_metric.update(*make_probabilities(10**6)[3:])
    peers = {
        "torcheval": te.BinaryBinnedAUPRC(threshold=200),
        "torchmetrics": tm.BinaryAveragePrecision(200, **NO_VALIDATION),
    }
    calls = {library: lambda peer=peer: peer.update(*inputs[3:]) for library, peer in peers.items()}
    yield f"binned update, {inputs.name}", lambda: own_metric.update(*inputs[3:]), calls


def make_wrapper_jobs(row_count):
    tags = ["O", *(f"{prefix}-{entity_type}" for entity_type in ("PER", "LOC", "ORG", "MISC") for prefix in "BI")]
    target = torch.randint(9, (max(row_count // 64, 32), 64)) * (torch.rand(max(row_count // 64, 32), 64) < 0.2)
    preds, spans = target.where(torch.rand(target.shape) < 0.95, torch.randint(9, target.shape)), sm.Spans(tags)
    predicted_tags, true_tags = (np.array(tags, object)[values].tolist() for values in (preds, target))
    for name, inputs in (("ids", (preds, target)), ("strings", (predicted_tags, true_tags))):
        yield make_compute_job(
            f"spans, {format_shape(*target.shape)} {name}",
            lambda: compute_single_batch(spans, *inputs).f1(),
            {"seqeval": lambda: seqeval_f1(true_tags, predicted_tags)},
        )

    inputs, groups = make_label_pairs(row_count, 10), torch.randint(20, (row_count,))
    grouped = sm.Grouped(inputs.make_accumulator(), 20)

    def compute_masked_worst_f1():
        group_batches = (
            (inputs.preds[groups == group_index], inputs.target[groups == group_index]) for group_index in range(20)
        )
        return min(
            te.functional.multiclass_f1_score(*batch, num_classes=10, average="macro") for batch in group_batches
        )

    yield make_compute_job(
        f"worst of 20 groups, {row_count:,} rows",
        lambda: compute_single_batch(grouped, *inputs[3:], groups=groups).worst()[1],
        {"torcheval": compute_masked_worst_f1},
    )
    running = {"torchmetrics": torchmetrics.wrappers.Running(tm.MulticlassF1Score(10, **NO_VALIDATION), 100)}
    yield make_update_job(
        f"window of 100, {row_count:,} rows", sm.Window(inputs.make_accumulator(), 100), inputs[3:], running
    )
    target, preds, rng = inputs.target.numpy(), inputs.preds.numpy(), np.random.default_rng(0)
    result, resample_count = (
        compute_single_batch(inputs.make_accumulator(), preds, target),
        1000 if row_count < 10_000 else 100,
    )

    def bootstrap_f1():
        samples = (rng.integers(row_count, size=row_count) for _ in range(resample_count))
        return np.quantile(
            [sk.f1_score(target[indices], preds[indices], average="macro") for indices in samples], 0.025
        )

    yield make_compute_job(
        f"interval, {resample_count:,} resamples of {row_count:,}",
        lambda: result.interval("f1", resamples=resample_count)[0],
        {"scikit-learn": bootstrap_f1},
        0.02,
    )
    paired, other_preds = sm.Paired(inputs.make_accumulator()), np.where(rng.random(row_count) < 0.1, target, preds)

    def bootstrap_f1_difference():
        samples = (rng.integers(row_count, size=row_count) for _ in range(100))
        return np.quantile(
            [
                np.diff(
                    [sk.f1_score(target[indices], values[indices], average="macro") for values in (preds, other_preds)]
                )
                for indices in samples
            ],
            0.025,
        )

    yield make_compute_job(
        f"paired difference, 100 resamples of {row_count:,}",
        lambda: compute_single_batch(paired, preds, other_preds, target).difference(resamples=100).low,
        {"scikit-learn": bootstrap_f1_difference},
        0.02,
    )
    inputs = make_probabilities(row_count, 14)
    metric, predicted_labels = inputs.make_accumulator(per_sample=True), inputs.preds.numpy() > 0.5
    reference = {
        "scikit-learn": lambda: sk.f1_score(inputs.target.numpy(), predicted_labels, average="samples", zero_division=0)
    }
    yield make_compute_job(
        f"samples average, {inputs.name}", lambda: compute_single_batch(metric, *inputs[3:]).f1("samples"), reference
    )
    side_length = int((row_count * 2) ** 0.5)
    images = [values.view(4, side_length, side_length) for values in make_label_pairs(4 * side_length**2, 5)[3:]]
    dice = {"torchmetrics": DiceScore(5, average="macro", input_format="index")}
    yield make_update_job(
        f"Dice per image, {format_shape(4, side_length, side_length)}",
        sm.Multiclass(5, per_sample=True),
        images,
        dice,
        get_score=lambda result: result.f1("samples"),
    )


def make_compat_jobs(_):
    for inputs in make_standard_inputs():
        if inputs.class_count <= 5000:
            size_arguments = {"num_classes": inputs.class_count, "num_labels": inputs.class_count, "average": "macro"}
            own_metric, peer = (
                compat.F1Score(inputs.task, **size_arguments),
                torchmetrics.F1Score(inputs.task, **size_arguments),
            )
            yield (
                f"compat update, {inputs.name}",
                lambda: own_metric.update(*inputs[3:]),
                {"torchmetrics' defaults": lambda: peer.update(*inputs[3:])},
            )
            yield make_compute_job(
                f"compat forward, {inputs.name}",
                lambda: own_metric(*inputs[3:]),
                {"torchmetrics' defaults": lambda: peer(*inputs[3:])},
            )
    for inputs in (make_logits(256, 10), make_probabilities(256)):
        own_metric, peer = (library.AUROC(inputs.task, num_classes=10) for library in (compat, torchmetrics))

        def run_updates(metric):
            metric.reset()
            for _ in range(100):
                metric.update(*inputs[3:])
            return metric

        def run_forwards(metric):
            metric.reset()
            return [metric(*inputs[3:]) for _ in range(10)][-1]

        name, defaults = f"compat AUROC, {inputs.name}", "torchmetrics' defaults"
        yield f"{name}, 100 updates", lambda: run_updates(own_metric), {defaults: lambda: run_updates(peer)}
        yield make_compute_job(
            f"{name}, and compute",
            lambda: run_updates(own_metric).compute(),
            {defaults: lambda: run_updates(peer).compute()},
        )
        yield make_compute_job(
            f"{name}, 10 forwards", lambda: run_forwards(own_metric), {defaults: lambda: run_forwards(peer)}
        )


SIZED_PARTS = {
    "containers": make_container_jobs,
    "dtypes_and_layouts": make_dtype_and_layout_jobs,
    "options": make_option_jobs,
    "curves": make_curve_jobs,
    "layers": make_wrapper_jobs,
}
UNSIZED_PARTS = {"reading": make_result_jobs, "compat_classes": make_compat_jobs}


def main(device, rng, selected_parts=None):
    warnings.simplefilter("ignore")
    small_row_count, large_row_count = int(rng.integers(200, 600)), int(rng.integers(80_000, 120_000))
    for part_name, make_jobs in (SIZED_PARTS | UNSIZED_PARTS).items():
        if selected_parts and part_name not in selected_parts:
            continue
        table_rows = []
        for row_count in (small_row_count, large_row_count) if part_name in SIZED_PARTS else (None,):
            # A job is timed before the next is made, so its closures see the right variables.
            for name, own_call, peers in make_jobs(row_count):
                timings = time_interleaved({"ours": own_call} | peers)
                fastest = min(peers, key=timings.get)
                table_rows.append(
                    [
                        name,
                        format_microseconds(timings["ours"]),
                        fastest,
                        format_ratio(timings[fastest] / timings["ours"]),
                    ]
                )
        print_table(part_name.replace("_", " ").capitalize(), ["job", "ours, µs", "fastest peer", "ratio"], table_rows)
