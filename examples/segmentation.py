"""Scores a segmentation model patient by patient. The scans are synthetic, and the model sees them slice by slice."""

import torch

import streammetrics as sm

CLASSES = ["background", "organ", "lesion"]
FOREGROUND = ["organ", "lesion"]


def make_scan(patient: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A noisy volume and its mask, shaped (slices, height, width). Scans differ in length, and one is very noisy."""
    slice_count = 20 + patient % 9
    grid = torch.meshgrid(*(torch.linspace(-1, 1, size) for size in (slice_count, 48, 48)), indexing="ij")
    distance = torch.stack(grid).norm(dim=0)
    mask = (distance < 0.5 + 0.3 * torch.rand(())).long() + (distance < 0.15 + 0.2 * torch.rand(()))
    noise = 1.2 if patient == 7 else 0.3 + 0.2 * torch.rand(())
    return mask + noise * torch.randn(mask.shape), mask


def predict_logits(slices: torch.Tensor) -> torch.Tensor:
    """Logits shaped (slices, classes, height, width), which favour the class nearest to the smoothed brightness."""
    smoothed = torch.nn.functional.avg_pool2d(slices[:, None], 3, stride=1, padding=1)
    return -(smoothed - torch.arange(len(CLASSES))[:, None, None]).square()


torch.manual_seed(0)
metric = sm.PerCase(sm.Multiclass(CLASSES))
for patient in range(30):
    volume, mask = make_scan(patient)
    for slices, target in zip(volume.split(8), mask.split(8), strict=True):
        metric.update(predict_logits(slices), target, ids=f"patient-{patient:02}")  # Slices with one id make one case.

result = metric.compute()
print(result, end="\n\n")
low, high = result.interval("f1", labels=FOREGROUND)
print(f"Dice per patient: {result.f1(labels=FOREGROUND):.3f} (95% interval {low:.3f} to {high:.3f})")
print(f"Dice of all voxels together: {result.pooled.f1(labels=FOREGROUND):.3f}")
print("worst:", ", ".join(f"{name} ({dice:.3f})" for name, dice in result.worst(3, labels=FOREGROUND)))
