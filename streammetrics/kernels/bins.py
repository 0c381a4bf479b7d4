"""The map from scores to histogram bins, in plain torch; the fused kernels follow it."""

import torch

from streammetrics.kernels.spec import Bins

PROBABILITY_PIVOT, LOGIT_PIVOT = 0x3E80_0000, 0x4000_0000  # the float32 bits of 0.25 and 2.0
FINE_SHIFT = 11  # keeps 12 of the 23 mantissa bits
# The three slopes give 4,096 bins to an octave for the 7 nearest the pivot,
# 2,048 for the next 14, and 64 for the rest.
FINE_OFFSET = 7 * 2048
COARSE_OFFSET = FINE_OFFSET + 21 * (2048 - 64)
MAX_REGION_OFFSET = 2**16 - 1


def compute_bin_indices(scores: torch.Tensor, bins: Bins) -> torch.Tensor:
    """Return each score's bin index, which is non-decreasing in the score.

    The axis has four regions: probabilities split at 1/4, 1/2 and 3/4, and other scores at -2, 0 and 2. Within a
    region, the bin follows the float bits of the distance to an anchor, where scores are dense (0, 1/2 and 1; or 0).
    Those bits approximate a logarithm and are identical on every device. The anchors have bins of their own, and so
    have probabilities just outside [0, 1].
    """
    edges = (0.25, 0.5, 0.75) if bins.probabilities else (-2.0, 0.0, 2.0)
    region = (scores >= edges[0]).int() + (scores >= edges[1]) + (scores >= edges[2])
    distance = (scores - ((region + 1) >> 1) * 0.5 if bins.probabilities else scores).abs()
    pivot = PROBABILITY_PIVOT if bins.probabilities else LOGIT_PIVOT
    pivot_distance = (distance.float().view(torch.int32) - pivot).abs() >> FINE_SHIFT
    region_offset = (
        pivot_distance.minimum(FINE_OFFSET + (pivot_distance >> 1))
        .minimum(COARSE_OFFSET + (pivot_distance >> 6))
        .clamp(max=MAX_REGION_OFFSET)
    )
    bins_per_region = bins.bins_per_region
    region_offset = torch.where(
        distance == 0, bins_per_region - 2, (region_offset >> bins.shift).clamp(max=bins_per_region - 3)
    )
    if bins.probabilities:
        region_offset = torch.where((scores < 0) | (scores > 1), bins_per_region - 1, region_offset)
    return region * bins_per_region + torch.where(region & 1 == 1, region_offset, bins_per_region - 1 - region_offset)
