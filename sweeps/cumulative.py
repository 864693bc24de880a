"""Augmentations added one after another: Hermann, Chen & Kornblith (2020).

python sweeps/cumulative.py --data IMAGENET

21 runs of ResNet-50: 18 on 115 million images and 3 on 346 million. The baseline and the first step are
also in interventions.py, and are copied. Expect each step to raise shape bias, and the last three to lower
accuracy. The order of the steps and their values have not been checked against the paper, so the table has
none of its numbers. We chose the optimiser's settings and the strength of the noise.

Without --data: a demo of 12 small runs on generated images. It omits the longer training.
"""

from itertools import accumulate
from operator import or_
from typing import Any

from texbias import Recipe
from texbias.cli.comparison import Comparison

# Each step keeps the fields of those before it.
STEPS: dict[str, dict[str, Any]] = {
    "1_colour": {"colour": 0.5},
    "2_blur": {"blur": 0.5},
    "3_noise": {"noise": 0.5},
    "4_large_crops": {"min_area": 0.64},
    "5_higher_probability": {"colour": 0.8, "blur": 0.8, "noise": 0.8},
    "6_longer_training": {"epochs": 270},
}

sweep = Comparison(
    Recipe(arch="resnet50", labeling="imagenet", images_per_class=None, epochs=90, lr=0.1),
    dict(zip(STEPS, accumulate(STEPS.values(), or_), strict=True)),
    demo={"steps": 200, "evaluations": 1, "seed": [0, 1]},
)

if __name__ == "__main__":
    sweep()
