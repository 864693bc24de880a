"""Learning shape against learning texture: Hermann & Kornblith (2019), section 3, Figure 3 and appendix C.1.

texbias fetch cue-conflict -o data; texbias generate navon -o data/navon
python sweeps/learning.py --data data/cue-conflict --data data/navon --data imagenet-c=PATH --no-weights
python analysis/figure3.py

220 runs for each dataset that is given, on 8, 29 and 807 million images in all. Without --no-weights, the 660
keep about 36 GB. The paper finds that shape is learned at least as easily as texture, and on the cue-conflict
stimuli far better. BagNet-17 does the reverse (Figure A.1): add --set arch=bagnet17. The splits and the
Navon figures follow the paper's rules with our own random seeds. We chose schedule and decay_norms.

Without --data: a demo of 36 small runs on generated images.
"""

from texbias import Recipe, Sweep

sweep = Sweep(
    base=Recipe(
        optimiser="adam",
        lr=3e-4,
        schedule="constant",
        warmup=0,
        weight_decay=1e-4,
        decay_norms=True,
        batch_size=64,
        epochs=90,
        evaluations=90,
        crop="none",
        normalise="data",
    ),
    axes={
        "data": ["cue-conflict", {"data": "navon", "flip": False}, "imagenet-c"],
        "arch": ["alexnet_narrow", "resnet50"],
        "labeling": ["shape", "texture"],
        "train_fraction": [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1],
        "split": range(5),
    },
    optional=["cue-conflict", "navon", "imagenet-c"],
    demo={
        "data": ["demo-conflict", {"data": "demo-navon", "flip": False}, "demo-corrupted"],
        **{"arch": "small_cnn", "lr": 1e-3, "epochs": 5, "evaluations": 5},
        **{"train_fraction": [0.2, 0.5, 1], "split": [0, 1]},
    },
    figure="analysis/figure3.py",
)

if __name__ == "__main__":
    sweep()
