"""Does shuffling the patches of training images lower shape bias, and does label smoothing interact?

python own_idea.py runs on the demo images. With --data PATH it runs on yours.
"""

import torch
import torch.nn.functional as F

from texbias import Recipe, Sweep


def shuffle_patches(images, generator, strength=0.5):
    """Permute the quadrants of each image with probability `strength`."""
    half = images.shape[-1] // 2
    is_selected = torch.rand(len(images), 1, 1, 1, generator=generator, device=images.device) < strength
    return torch.where(is_selected, images.roll((half, half), dims=(2, 3)), images)


def smoothed_loss(logits, targets, smoothing=0.1):
    return F.cross_entropy(logits, targets, label_smoothing=smoothing)


def measure_confidence(context):
    """The mean probability of the most likely output on the cue-conflict stimuli."""
    logits = context.compute_logits(context.stimulus_pixels)
    return {"confidence": logits.softmax(1).amax(1).mean().item()}


sweep = Sweep(
    base=Recipe(augmentation=shuffle_patches, objective=smoothed_loss),
    axes={"augmentation.strength": [0, 0.5, 1], "objective.smoothing": [0, 0.2], "seed": [0, 1, 2]},
    measures=[measure_confidence],
)

if __name__ == "__main__":
    sweep()
