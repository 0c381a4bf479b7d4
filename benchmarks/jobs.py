"""End-to-end benchmarks, from the first update to the scores, against peers with input validation disabled."""

import logging
import statistics
import time
import warnings
from functools import partial

import torch
import torchmetrics
from torch.nn.functional import cross_entropy, one_hot
from torcheval import metrics as te
from torchmetrics import classification as tm
from torchmetrics.functional import classification as tm_functional

import streammetrics as sm
from benchmarks.timing import (
    TimedResult,
    check_agreement,
    format_microseconds,
    format_ratio,
    print_table,
    time_interleaved,
)
from benchmarks.updates import make_logits, make_probabilities
from streammetrics import compat

NO_VALIDATION = {"validate_args": False}
MAX_CLASSES_FOR_MATRIX = 2000  # Beyond it, a peer that keeps a confusion matrix spends its time on that.


class BincountF1:
    """A hand-written baseline: a confusion matrix from `bincount`. On a GPU, each update synchronizes."""

    def __init__(self, class_count, device):
        self.class_count, self.device = class_count, device
        self.reset()

    def reset(self):
        self.matrix = torch.zeros(self.class_count**2, dtype=torch.long, device=self.device)

    def update(self, scores, target):
        self.matrix += torch.bincount(target * self.class_count + scores.argmax(1), minlength=self.class_count**2)

    def compute(self):
        matrix = self.matrix.view(self.class_count, self.class_count)
        return (2 * matrix.diag() / (matrix.sum(0) + matrix.sum(1))).nanmean()


class IndexAddF1:
    """A hand-written baseline that avoids GPU synchronization: F1 from `argmax` and `index_add_`."""

    def __init__(self, class_count, device, class_dim=1, padded=False):
        self.class_count, self.class_dim, self.padded = class_count, class_dim, padded
        self.has_matrix = class_count <= MAX_CLASSES_FOR_MATRIX
        self.counts = torch.zeros(
            (class_count if self.has_matrix else 3) * class_count, dtype=torch.long, device=device
        )
        self.ones = torch.ones(1, dtype=torch.long, device=device)

    def reset(self):
        self.counts.zero_()

    def update(self, scores, target):
        predicted = scores.argmax(self.class_dim)
        if target.ndim > 1:
            predicted, target = predicted.flatten(), target.flatten()
        if self.padded:
            increments, target = (target >= 0).long(), target.clamp(min=0)
        else:
            increments = self.ones = self.ones if self.ones.shape == target.shape else torch.ones_like(target)
        if self.has_matrix:
            self.counts.index_add_(0, predicted.add_(target, alpha=self.class_count), increments)
        else:
            tp, support, predictions = self.counts.view(3, -1)
            tp.index_add_(0, target, increments * (predicted == target))
            support.index_add_(0, target, increments)
            predictions.index_add_(0, predicted, increments)

    def compute(self):
        table = self.counts.view(-1, self.class_count)
        tp, support, predictions = (table.diag(), table.sum(1), table.sum(0)) if self.has_matrix else table
        return (2 * tp / (support + predictions)).nanmean()


def make_epoch_call(metric, batches, get_score=lambda result: result, prepare=None):
    """Return a function that runs one epoch. `prepare` preprocesses each batch, and is included in the timing."""

    def run_epoch():
        metric.reset()
        for batch in batches:
            metric.update(*(prepare(*batch) if prepare else batch))
        return float(get_score(metric.compute()))

    return run_epoch


def make_f1_job(name, own_metric, batches, class_count, prepare=None, **layout):
    """With a `layout`, the `index_add_` peer takes the batches as they are, and only the others need `prepare`."""
    device = batches[0][0].device
    peers = {"torcheval": te.MulticlassF1Score(num_classes=class_count, average="macro", device=device)}
    if class_count <= MAX_CLASSES_FOR_MATRIX:
        peers |= {
            "torchmetrics": tm.MulticlassF1Score(class_count, **NO_VALIDATION).to(device),
            "bincount": BincountF1(class_count, device),
        }
    peers = {library: make_epoch_call(peer, batches, prepare=prepare) for library, peer in peers.items()}
    peers["index_add_"] = make_epoch_call(
        IndexAddF1(class_count, device, **layout), batches, prepare=None if layout else prepare
    )
    return name, make_epoch_call(own_metric, batches, sm.Result.f1), peers


def make_token_batch(sentence_count, length, class_count, device, dtype=torch.float32):
    scores, target = make_logits(sentence_count * length, class_count, dtype=dtype, device=device)[3:]
    target = target.where(torch.rand(len(target), device=device) < 0.7, -100)
    return scores.view(sentence_count, length, class_count), target.view(sentence_count, length)


def make_token_job(name, batches, class_count):
    def drop_padding(scores, target):
        mask = target != -100
        return scores[mask], target[mask]

    return make_f1_job(
        name, sm.Multiclass(class_count, class_dim=-1), batches, class_count, drop_padding, class_dim=-1, padded=True
    )


def make_f1_epoch_jobs(vary_size, device):
    for batch_count, row_count, class_count in ((200, 64, 10), (30, 256, 1000)):
        row_count, class_count = vary_size(row_count), vary_size(class_count)
        batches = [make_logits(row_count, class_count, device=device)[3:] for _ in range(batch_count)]
        yield make_f1_job(
            f"F1, {batch_count} batches of {row_count} x {class_count:,}",
            sm.Multiclass(class_count),
            batches,
            class_count,
        )
        varying_batches = [
            make_logits(vary_size(row_count), class_count, device=device)[3:] for _ in range(batch_count)
        ]
        yield make_f1_job(
            f"F1, {batch_count} batches of changing size x {class_count:,}",
            sm.Multiclass(class_count),
            varying_batches,
            class_count,
        )
        one_hot_batches = [(scores, one_hot(target, class_count).float()) for scores, target in batches]
        name = f"F1, one-hot targets, {batch_count} batches of {row_count} x {class_count:,}"
        yield make_f1_job(
            name,
            sm.Multiclass(class_count),
            one_hot_batches,
            class_count,
            lambda scores, target: (scores, target.argmax(1)),
        )

    for batch_count, sentence_count, class_count in ((100, 16, 9), (10, 8, 5000)):
        class_count = vary_size(class_count)
        batches = [make_token_batch(sentence_count, vary_size(48), class_count, device) for _ in range(batch_count)]
        yield make_token_job(f"F1, {batch_count} batches of padded tokens x {class_count:,}", batches, class_count)


def make_single_batch_jobs(vary_size, device):
    class_count = vary_size(10)
    batch = make_logits(vary_size(64), class_count, device=device)[3:]

    def compute_single_batch(make_metric, get_score=lambda result: result):
        metric = make_metric()
        metric.update(*batch)
        return float(get_score(metric.compute()))

    def make_call(function, *arguments, **keywords):
        return lambda: float(function(*arguments, **keywords))

    peers = {
        "torcheval": partial(
            compute_single_batch, partial(te.MulticlassF1Score, num_classes=class_count, average="macro", device=device)
        ),
        "torchmetrics": partial(
            compute_single_batch, lambda: tm.MulticlassF1Score(class_count, **NO_VALIDATION).to(device)
        ),
        "bincount": partial(compute_single_batch, partial(BincountF1, class_count, device)),
        "index_add_": partial(compute_single_batch, partial(IndexAddF1, class_count, device)),
    }
    yield (
        "construct, one small batch, F1",
        partial(compute_single_batch, partial(sm.Multiclass, class_count), sm.Result.f1),
        peers,
    )
    for row_count in (vary_size(256), vary_size(100_000)):
        scores, target = make_logits(row_count, class_count, device=device)[3:]
        yield (
            f"compat.functional F1, {row_count:,} x {class_count}",
            make_call(compat.functional.classification.multiclass_f1_score, scores, target, class_count),
            {
                "torcheval": make_call(
                    te.functional.multiclass_f1_score, scores, target, num_classes=class_count, average="macro"
                ),
                "torchmetrics": make_call(
                    tm_functional.multiclass_f1_score, scores, target, class_count, **NO_VALIDATION
                ),
            },
        )
        binary_batch = make_probabilities(row_count, device=device)[3:]
        yield (
            f"compat.functional binary AUROC, {row_count:,}",
            make_call(compat.functional.classification.binary_auroc, *binary_batch),
            {
                "torcheval": make_call(te.functional.binary_auroc, *binary_batch),
                "torchmetrics": make_call(tm_functional.binary_auroc, *binary_batch, **NO_VALIDATION),
            },
        )


def make_binary_auroc_jobs(batch_count, row_count, device):
    batches = [make_probabilities(row_count, device=device)[3:] for _ in range(batch_count)]
    peers = {
        "torcheval": make_epoch_call(te.BinaryAUROC(device=device), batches),
        "torchmetrics": make_epoch_call(tm.BinaryAUROC(**NO_VALIDATION).to(device), batches),
    }
    name = f"binary AUROC, {batch_count} batches of {row_count:,}"
    yield name, make_epoch_call(sm.BinaryCurves(), batches, sm.CurvesResult.auroc), peers
    yield f"compat {name}", make_epoch_call(compat.BinaryAUROC().to(device), batches), peers


def make_multiclass_auroc_jobs(batch_count, row_count, class_count, device):
    batches = [make_logits(row_count, class_count, device=device)[3:] for _ in range(batch_count)]
    torcheval = te.MulticlassAUROC(num_classes=class_count, device=device)
    peers = {
        "torcheval": make_epoch_call(torcheval, batches, prepare=lambda scores, target: (scores.softmax(1), target)),
        "torchmetrics": make_epoch_call(tm.MulticlassAUROC(class_count, **NO_VALIDATION).to(device), batches),
    }
    name = f"AUROC, {batch_count} batches of {row_count:,} x {class_count:,}"
    yield (
        name,
        make_epoch_call(sm.MulticlassCurves(class_count, scores="logits"), batches, sm.CurvesResult.auroc),
        peers,
    )
    yield f"compat {name}", make_epoch_call(compat.MulticlassAUROC(class_count).to(device), batches), peers


def make_auroc_epoch_jobs(vary_size, device):
    for batch_count, row_count in ((200, 64), (20, 50_000)):
        yield from make_binary_auroc_jobs(batch_count, vary_size(row_count), device)
    for batch_count, row_count, class_count in ((200, 64, 10), (20, 500, 100)):
        yield from make_multiclass_auroc_jobs(batch_count, vary_size(row_count), vary_size(class_count), device)


def make_wrapped_curve_jobs(vary_size, device):
    row_count, site_count = vary_size(256), vary_size(5)
    batches = [
        (*make_probabilities(row_count, device=device)[3:], torch.randint(site_count, (row_count,), device=device))
        for _ in range(100)
    ]
    grouped, by_site = (
        sm.Grouped(sm.BinaryCurves(), site_count),
        [te.BinaryAUROC(device=device) for _ in range(site_count)],
    )

    def run_grouped():
        for scores, target, site in batches:
            grouped.update(scores, target, groups=site)
        return grouped.compute(reset=True).worst("auroc")[1]

    def run_masked():
        for scores, target, site in batches:
            for site_index, metric in enumerate(by_site):
                metric.update(scores[mask := site == site_index], target[mask])
        return min([(float(metric.compute()), metric.reset())[0] for metric in by_site])

    yield f"worst AUROC of {site_count} groups, 100 batches of {row_count}", run_grouped, {"torcheval": run_masked}
    ungrouped_batches = [batch[:2] for batch in batches]
    yield (
        f"AUROC of the last 20 of 100 batches of {row_count}",
        make_epoch_call(sm.Window(sm.BinaryCurves(), 20), ungrouped_batches, sm.CurvesResult.auroc),
        {
            "torcheval": make_epoch_call(
                te.WindowedBinaryAUROC(max_num_samples=20 * row_count, device=device), ungrouped_batches
            )
        },
    )


def make_four_metrics(library, class_count, **options):
    class_names = ("MulticlassAccuracy", "MulticlassPrecision", "MulticlassRecall", "MulticlassF1Score")
    return [getattr(library.classification, class_name)(class_count, **options) for class_name in class_names]


def make_collections(class_count, device):
    """Return the compat and the torchmetrics collections of accuracy, precision, recall and F1."""
    own_collection = compat.MetricCollection(make_four_metrics(compat, class_count))
    return own_collection.to(device), torchmetrics.MetricCollection(
        make_four_metrics(torchmetrics, class_count, **NO_VALIDATION)
    ).to(device)


def make_validation_jobs(vary_size, device):
    for batch_count, row_count, class_count in ((100, 128, 10), (20, 256, 1000)):
        row_count = vary_size(row_count)
        batches, shape = (
            [make_logits(row_count, class_count, device=device)[3:] for _ in range(batch_count)],
            f"{batch_count} batches of {row_count} x {class_count:,}",
        )
        losses = [(cross_entropy(*batch, reduction="none"),) for batch in batches]

        def get_f1(scores):
            return scores["MulticlassF1Score"]

        own_metric, peer_metric = make_collections(class_count, device)
        name = f"compat MetricCollection of four, {shape}"
        yield (
            name,
            make_epoch_call(own_metric, batches, get_f1),
            {"torchmetrics": make_epoch_call(peer_metric, batches, get_f1)},
        )
        yield (
            f"ECE, {shape}",
            make_epoch_call(
                sm.MulticlassCalibration(class_count, scores="logits"), batches, lambda result: result.ece()
            ),
            {
                "torchmetrics": make_epoch_call(
                    tm.MulticlassCalibrationError(class_count, **NO_VALIDATION).to(device), batches
                )
            },
        )
        own_metric = make_validation_collection(class_count)
        peer_metric, peer_loss = (metric.to(device) for metric in make_peer_validation_metrics(class_count))

        def run_own_collection():
            for batch, [loss] in zip(batches, losses, strict=True):
                own_metric.update(*batch, loss=loss)
            return own_metric.compute(reset=True).to_dict()["class/f1"]

        def run_peer_metrics():
            make_epoch_call(peer_loss, losses)()
            return make_epoch_call(peer_metric, batches, get_f1)()

        yield (
            f"Collection of accuracy, P, R, F1, AUROC, ECE and loss, {shape}",
            run_own_collection,
            {"torchmetrics": run_peer_metrics},
        )

    losses = [(torch.rand(vary_size(64), device=device),) for _ in range(200)]
    peers = {
        "torcheval": te.Mean(device=device),
        "torchmetrics": torchmetrics.MeanMetric(nan_strategy="disable").to(device),
    }
    yield (
        "Mean, 200 batches",
        make_epoch_call(sm.Mean(), losses, float),
        {library: make_epoch_call(peer, losses) for library, peer in peers.items()},
    )


def make_validation_collection(class_count):
    members = {
        "class": sm.Multiclass(class_count),
        "curves": sm.MulticlassCurves(class_count, scores="logits"),
        "calibration": sm.MulticlassCalibration(class_count, scores="logits"),
    }
    return sm.Collection(members | {"loss": sm.Mean()})


def make_peer_validation_metrics(class_count, **options):
    options |= NO_VALIDATION
    extra_metrics = [tm.MulticlassAUROC(class_count, **options), tm.MulticlassCalibrationError(class_count, **options)]
    loss = torchmetrics.MeanMetric(nan_strategy="disable", compute_with_cache=False)
    return torchmetrics.MetricCollection(make_four_metrics(torchmetrics, class_count, **options) + extra_metrics), loss


def make_volume_jobs(vary_size, device):
    from monai.metrics import DiceMetric
    from monai.networks import one_hot as to_one_hot

    class_count, side_length = vary_size(5), vary_size(64)
    batches, dice = (
        [make_logits(2, class_count, side_length, side_length, side_length, device=device)[3:] for _ in range(3)],
        DiceMetric(),
    )

    def run_monai():
        dice.reset()
        for scores, target in batches:
            dice(to_one_hot(scores.argmax(1, keepdim=True), class_count), to_one_hot(target[:, None], class_count))
        return float(dice.aggregate())

    own_call = make_epoch_call(
        sm.PerCase(sm.Multiclass(class_count)), batches, lambda result: result.f1(skip="empty_target")
    )
    yield f"Dice per case, 3 batches of 2 x {class_count} x {side_length}³", own_call, {"MONAI": run_monai}


def make_lightning_jobs(vary_size, device):
    """Only the time inside the module's hooks is counted: updating, logging and computing."""
    import lightning

    class TimedValidationModule(lightning.LightningModule):
        def __init__(self, metrics):
            super().__init__()
            self.metrics = metrics

        def validation_step(self, batch):
            start = time.perf_counter()
            self.metrics.update(*batch)
            self.seconds += time.perf_counter() - start

        def on_validation_epoch_end(self):
            start = time.perf_counter()
            scores = {name: float(value) for name, value in self.metrics.compute().items()}
            self.metrics.reset()
            self.seconds += time.perf_counter() - start
            self.log_dict(scores)

    class_count, row_count = vary_size(10), vary_size(64)
    batches = [make_logits(row_count, class_count, device=device)[3:] for _ in range(50)]
    trainer_options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator=device, devices=1, **trainer_options)

    def run_validation(module):
        module.seconds = 0
        [scores] = trainer.validate(module, torch.utils.data.DataLoader(batches, batch_size=None), verbose=False)
        return TimedResult(scores["MulticlassF1Score"], module.seconds)

    own_module, peer_module = map(TimedValidationModule, make_collections(class_count, device))
    name = f"compat MetricCollection in Lightning's hooks, 50 batches of {row_count} x {class_count}"
    yield name, partial(run_validation, own_module), {"torchmetrics": partial(run_validation, peer_module)}


def make_forward_jobs(vary_size, device):
    """`forward` counts a batch and returns its scores, which stay on the device, as Lightning logs them."""

    def make_forward_epoch_call(metric, batches, get_score=lambda result: result):
        def run_epoch():
            metric.reset()
            for batch in batches:
                value = metric(*batch)
            return float(get_score(value)) + float(get_score(metric.compute()))

        return run_epoch

    for batch_count, row_count, class_count in ((100, 128, 10), (20, 256, 1000)):
        row_count = vary_size(row_count)
        batches = [make_logits(row_count, class_count, device=device)[3:] for _ in range(batch_count)]
        single_metrics = (
            compat.MulticlassF1Score(class_count).to(device),
            tm.MulticlassF1Score(class_count, **NO_VALIDATION).to(device),
        )
        for name, metrics, get_score in (
            ("F1", single_metrics, lambda score: score),
            (
                "MetricCollection of four",
                make_collections(class_count, device),
                lambda scores: scores["MulticlassF1Score"],
            ),
        ):
            own_call, peer_call = (make_forward_epoch_call(metric, batches, get_score) for metric in metrics)
            yield (
                f"compat forward, {name}, {batch_count} batches of {row_count} x {class_count:,}",
                own_call,
                {"torchmetrics": peer_call},
            )


def make_gpu_sized_jobs(vary_size, device):
    length, class_count = vary_size(1024), vary_size(100_000)
    batches = [make_token_batch(4, length, class_count, device, torch.bfloat16) for _ in range(4)]
    yield make_token_job(
        f"F1, 4 batches of 4 x {length:,} x {class_count:,} bfloat16 token logits", batches, class_count
    )

    def flatten_pixels(scores, target):
        return scores.movedim(1, -1).flatten(0, -2), target.flatten()

    class_count = vary_size(19)
    batches = [make_logits(8, class_count, 512, 1024, device=device)[3:] for _ in range(4)]
    name = f"F1, 4 batches of 8 x {class_count} x 512 x 1,024"
    yield make_f1_job(name, sm.Multiclass(class_count), batches, class_count, flatten_pixels, class_dim=1)
    yield from make_binary_auroc_jobs(20, 1_000_000, device)
    yield from make_multiclass_auroc_jobs(50, 1000, 1000, device)


PARTS = {
    "f1_epochs": make_f1_epoch_jobs,
    "single_batches": make_single_batch_jobs,
    "auroc_epochs": make_auroc_epoch_jobs,
    "wrapped_curves": make_wrapped_curve_jobs,
    "validation_loops": make_validation_jobs,
    "volumes": make_volume_jobs,
    "lightning_steps": make_lightning_jobs,
}
GPU_PARTS = {"forward_epochs": make_forward_jobs, "gpu_sized": make_gpu_sized_jobs}


def main(device, rng, selected_parts=None):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    def vary_size(length):
        return max(2, round(length * 2 ** rng.uniform(-0.7, 0.7)))

    measurements = []
    for part_name, make_jobs in (PARTS | GPU_PARTS if device == "cuda" or selected_parts else PARTS).items():
        # A job is timed before the next is made, so its closures see the right variables.
        for name, own_call, peers in (
            make_jobs(vary_size, device) if not selected_parts or part_name in selected_parts else ()
        ):
            check_agreement(name, {"ours": own_call()} | {library: run() for library, run in peers.items()}, 1e-4)
            timings = time_interleaved({"ours": own_call} | peers, device)
            fastest = min(peers, key=timings.get)
            measurements.append(
                (timings[fastest] / timings["ours"], name, format_microseconds(timings["ours"]), fastest)
            )
    table = [[*columns, format_ratio(ratio)] for ratio, *columns in sorted(measurements)]
    table.append(["geometric mean", "", "", format_ratio(statistics.geometric_mean(row[0] for row in measurements))])
    print_table("Whole jobs", ["job", "ours, µs", "fastest peer", "ratio"], table)
