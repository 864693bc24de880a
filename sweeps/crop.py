"""Random against center crops: Hermann & Kornblith (2019), section 7.1, Table 2 and appendix C.5.

python sweeps/crop.py --data IMAGENET
python analysis/table2.py; python analysis/figure_a2.py; python analysis/figure_a3.py

8 runs on all 1,000 classes: six of 115 million images and two of 192 million. Each is scored at its best
top-1 accuracy, which is `task_accuracy`. In the paper, center crops raise every network's shape bias, by
4 to 9 points, and lower its top-1 accuracy by 3 to 9. texbias/config/presets.py lists the values we chose.

Without --data: a demo of 8 small runs on generated images.
"""

from texbias import Recipe, Sweep
from texbias.config.presets import (
    LARGE_BATCH_PRESET,
    TORCHVISION_DEMO_PRESETS,
    TORCHVISION_LEARNING_RATES,
    TORCHVISION_PRESET,
)

sweep = Sweep(
    base=Recipe(**TORCHVISION_PRESET, lr=TORCHVISION_LEARNING_RATES["resnet50"]),
    axes={
        "arch": [
            *({"arch": arch, "lr": lr} for arch, lr in TORCHVISION_LEARNING_RATES.items()),
            {"arch": "inception_resnet_v2", "resolution": 299, **LARGE_BATCH_PRESET},
        ],
        "crop": ["random", "center"],
    },
    demo={"arch": TORCHVISION_DEMO_PRESETS, "seed": [0, 1]},
    figure="analysis/table2.py",
)

if __name__ == "__main__":
    sweep()
