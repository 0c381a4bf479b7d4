"""Adapters that give each installed library's F1 metric `update` and `compute` methods."""

from types import SimpleNamespace

from benchmarks.timing import is_installed

MAX_TORCHMETRICS_CLASSES = 5000  # it builds a matrix at every update: 20 GB for 50,257 classes


def make_f1_metrics(task, class_count, device="cpu", **options):
    """Return the F1 metrics by library name. With `options`, which are torchmetrics', return only its metrics."""
    import torchmetrics

    metrics = {}
    size_arguments = {"num_classes": class_count, "num_labels": class_count, "average": "macro"}
    for name, validate_args in (("torchmetrics", True), ("torchmetrics, checks off", False)):
        if class_count <= MAX_TORCHMETRICS_CLASSES:
            metrics[name] = torchmetrics.F1Score(task, **size_arguments, validate_args=validate_args, **options).to(
                device
            )
    if is_installed("torcheval") and task != "multilabel" and not options:
        from torcheval.metrics import BinaryF1Score, MulticlassF1Score

        metric = BinaryF1Score() if task == "binary" else MulticlassF1Score(num_classes=class_count, average="macro")
        metrics["torcheval"] = _wrap_with_flattening(metric.to(device))
    if is_installed("ignite") and not options:
        metrics["ignite"] = _make_ignite_f1(task, device)
    return metrics


def _wrap_with_flattening(metric):
    def update(preds, target):
        if target.ndim > 1:  # torcheval takes rows only
            preds = preds.movedim(1, -1).flatten(0, -2) if preds.ndim > target.ndim else preds.flatten()
            target = target.flatten()
        metric.update(preds, target)

    return SimpleNamespace(update=update, compute=metric.compute)


def _make_ignite_f1(task, device):
    from ignite.metrics import Precision, Recall

    metrics = [
        metric_class(average=False, is_multilabel=task == "multilabel", device=device)
        for metric_class in (Precision, Recall)
    ]

    def update(preds, target):
        output = (preds if task == "multiclass" else (preds >= 0.5).long(), target)
        for metric in metrics:
            metric.update(output)

    def compute():
        precision, recall = (metric.compute() for metric in metrics)
        f1 = 2 * precision * recall / (precision + recall + 1e-30)
        if task != "multiclass":
            return f1 if task == "binary" else f1.mean()
        return f1[metrics[0]._denominator + metrics[1]._denominator > 0].mean()

    return SimpleNamespace(update=update, compute=compute)
