"""Minimum crop area, colour distortion, blur and noise, on the recipe of Hermann & Kornblith (2019) 7.2.

python sweeps/augmentation.py --data IMAGENET
python analysis/augmentation.py

96 runs of ResNet-50 on 16 classes, each on 10.24 million images. Three are also in lr_wd.py, and are copied.
The 2019 paper has no such experiment, so there are no published numbers here. Expect milder crops to raise
shape bias, as center crops do in its 7.1. Its 2020 version finds that the three distortions raise it too.
We chose the grid, lr and lr_wd. A distortion's value is the fraction of images that it is applied to.

Without --data: a demo of 16 small runs on generated images.
"""

from texbias import Recipe, Sweep

sweep = Sweep(
    base=Recipe(arch="resnet50", labeling="superclass", crop="random", steps=40_000, lr=0.1, lr_wd=1e-4),
    axes={
        "min_area": [0.08, 0.16, 0.32, 0.64],
        "colour": [0, 0.5],
        "blur": [0, 0.5],
        "noise": [0, 0.5],
        "seed": [0, 1, 2],
    },
    demo={"min_area": [0.08, 0.64], "steps": 180, "evaluations": 1, "seed": 0},
    figure="analysis/augmentation.py",
)

if __name__ == "__main__":
    sweep()
