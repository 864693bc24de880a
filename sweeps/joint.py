"""A grid over all five axes, on the recipe of Hermann & Kornblith 7.2.

With --data IMAGENET: 2,592 runs of 10.24 million images, for a cluster. The 108 of lr_wd.py are among
them, and are copied. Estimate its cost with --dry-run first. Add the 1,000-way scheme, which streams all
of ImageNet, with --set labeling=superclass,fine,imagenet.

Without --data: a demo of 32 small runs on generated images.
"""

from texbias import Sweep

sweep = Sweep(
    axes={
        "lr": [0.01, 0.032, 0.1, 0.32, 1.0, 3.2],
        "lr_wd": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
        "crop": ["random", "mild", "center"],
        "arch": ["resnet18", "resnet50", "alexnet", "vgg16"],
        "labeling": ["superclass", "fine"],
        "seed": [0, 1, 2],
    },
    demo={
        "lr": [0.04, 0.2],
        "lr_wd": [1e-4, 1e-3],
        "crop": ["random", "center"],
        "arch": ["small_cnn", "timm:test_resnet"],
        "seed": 0,
    },
)

if __name__ == "__main__":
    sweep()
