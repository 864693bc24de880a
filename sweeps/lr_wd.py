"""Learning rate × weight decay: Hermann & Kornblith (2019), section 7.2 and Figure 6.

With --data IMAGENET: 108 runs of ResNet-50, each on 10.24 million images. The paper finds the most
shape bias at the highest learning rate that trains reliably. It does not list its grid; this one is ours.

Without --data: a demo of 32 small runs on generated images, a few minutes on a laptop.
"""

from texbias import Recipe, Sweep

sweep = Sweep(
    base=Recipe(
        arch="resnet50",
        labeling="superclass",
        images_per_class=1000,
        resolution=224,
        crop="random",
        steps=40_000,
        batch_size=256,
        momentum=0.9,
    ),
    axes={
        "lr": [0.01, 0.032, 0.1, 0.32, 1.0, 3.2],
        "lr_wd": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
        "seed": [0, 1, 2],
    },
    demo={"lr": [0.008, 0.04, 0.2, 1.0], "lr_wd": [1e-5, 1e-4, 1e-3, 1e-2], "seed": [0, 1]},
)

if __name__ == "__main__":
    sweep()
