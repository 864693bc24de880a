"""A search of all five axes for the best trade-off between accuracy and shape bias.

With --data IMAGENET: 300 runs of 10.24 million images, among which only those that reach 70% accuracy
count. It resumes, and starts from the runs of lr_wd.py and joint.py that lie in its ranges. Up to 90
more runs then confirm the front with fresh seeds (--seeds fixed omits them).

Without --data: a demo of 32 small runs on generated images, and up to 16 that confirm them.
"""

from texbias import Range, Sweep

sweep = Sweep(
    axes={
        "lr": Range(0.003, 3.2),
        "lr_wd": Range(1e-6, 1e-2),
        "crop": ["random", "mild", "center"],
        "arch": ["resnet18", "resnet50", "alexnet"],
        "labeling": ["superclass", "fine"],
    },
    trials=300,
    min_accuracy=0.7,
    seeds="auto",
    budget=90,
    demo={"arch": ["small_cnn", "timm:test_resnet"]},
)

if __name__ == "__main__":
    sweep()
