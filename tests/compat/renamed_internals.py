"""Runs compat under a Trainer, after renaming private names in the source of torchmetrics and Lightning."""

import re
from importlib.machinery import SourceFileLoader

PRIVATE_NAMES = re.compile(
    rb"\b_(update_count|forward_cache|computed|is_synced|to_sync|defaults|persistent|reductions|wrap_update|wrap_compute"
    rb"|copy_state_dict|reduce_states|forward_\w+_state_update|sync_dist|plot|set_name|groups_checked|active_loop)\b"
)
get_original_code = SourceFileLoader.get_code


def get_renamed_code(loader, name):
    if name.startswith(("torchmetrics", "lightning.pytorch")):
        source, count = PRIVATE_NAMES.subn(rb"_renamed_\1", loader.get_data(loader.path))
        if count:
            return loader.source_to_code(source, loader.path)
    return get_original_code(loader, name)


def main():
    SourceFileLoader.get_code = get_renamed_code
    import lightning
    import torch
    import torchmetrics
    from torch.utils.data import DataLoader, DistributedSampler

    from streammetrics import compat

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            metrics = {"accuracy": compat.BinaryAccuracy(), "auroc": compat.BinaryAUROC()}
            self.metrics, self.mean = compat.MetricCollection(metrics, prefix="val/"), compat.MeanMetric()
            self.metrics.persistent(True)

        def validation_step(self, batch, index):
            self.metrics(*batch)
            self.log_dict(self.metrics, on_step=True, on_epoch=True)

    assert not hasattr(torchmetrics.SumMetric(), "_update_count") and not hasattr(lightning.Trainer, "_active_loop")
    preds, target = torch.tensor([0.9, 0.8, 0, 0.6, 0, 0.1, 0, 0.2, 0]), torch.tensor([0, 1, 0, 0, 0, 0, 0, 0, 0])
    rows = list(zip(preds, target, strict=True))
    loader = DataLoader(rows, 3, sampler=DistributedSampler(rows, 2, 1, shuffle=False))
    trainer, module = lightning.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu"), Module()
    assert trainer.validate(module, loader, verbose=False) == [{"val/accuracy_epoch": 0.75, "val/auroc_epoch": 1}]

    accuracy, other = module.metrics["accuracy"], compat.BinaryAccuracy()
    assert (accuracy(preds[:2], target[:2]), accuracy.compute()) == (0.5, 0.5)
    other.update(target[:2], target[:2])
    accuracy.merge_state(other)
    assert accuracy.compute() == 0.75 and accuracy.update_called
    other.load_state_dict(accuracy.clone().to(torch.float64).state_dict())
    assert other.compute() == 0.75 and accuracy.plot()[1].get_ylabel() == "BinaryAccuracy"
    assert (module.mean(1.0), module.mean(3.0), module.mean.compute()) == (1, 3, 2)
    assert compat.functional.accuracy(preds[:2], target[:2], "binary") == 0.5
    print("checked")


if __name__ == "__main__":
    main()
