"""The learning-rate schedule of the segmentation networks and of the object detector."""

POLYNOMIAL_DECAY_POWER = 0.9


def compute_lr_factor(progress: float, warmup_progress: float) -> float:
    """Return the multiplier of the base learning rate: a linear warm-up times a polynomial decay.

    Args:
        progress: The completed fraction of the training, from 0 to 1.
        warmup_progress: The completed fraction of the warm-up. It is 1 or more after the warm-up.
    """
    return (1 - progress) ** POLYNOMIAL_DECAY_POWER * min(1, warmup_progress)
