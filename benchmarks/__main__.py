"""Compare texbias with a peer implementation. A ratio above 1 means that texbias is better."""

import argparse
import importlib
import json
from collections.abc import Iterable

from benchmarks.rows import BenchmarkRow

# argparse, because the GPU benchmark runs on machines that have little more than torch.
parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
subparsers = parser.add_subparsers(dest="name", required=True)
gpu = subparsers.add_parser("gpu", help="training speed on one GPU, without Ray or MLflow")
gpu.add_argument("--only", nargs="+", default=[""], help="select rows by substrings of their names")
gpu.add_argument("--seconds", type=float, default=4, help="the training time of each row's runs")
gpu.add_argument("--peers", nargs="+", default=["graphed"], choices=["eager", "compiled", "graphed"])
gpu.add_argument("--candidates", nargs="+", default=[], help="combinations to time, each as NAME[,NAME…]")
switch = subparsers.add_parser("switch", help="the idle time between consecutive runs, also without a GPU")
switch.add_argument("--archs", nargs="+", default=["resnet18", "resnet50", "alexnet", "vgg16"])
subparsers.add_parser("traffic", help="the bytes and launches of a ResNet's step, counted without a GPU")
feed = subparsers.add_parser("feed", help="the host's batch throughput, for images that exceed GPU memory")
feed.add_argument("--photos", required=True, help="a directory of full-size photos, which are repeated")
feed.add_argument("--images", type=int, default=16_000)
cpu = subparsers.add_parser("cpu-sweep", help="a 12-run sweep on the CPU, whole command")
cpu.add_argument("--data", required=True, help="Tiny ImageNet")
cpu.add_argument("--stimuli", required=True)
cpu.add_argument("--steps", type=int, default=200)
overhead = subparsers.add_parser("overhead", help="runs that do no work, through Tune into MLflow")
overhead.add_argument("--runs", type=int, nargs="+", default=[1000, 10_000])
startup = subparsers.add_parser("startup", help="a command with two tiny runs, and its repetition")
startup.add_argument("--repeats", type=int, default=3)
answers = subparsers.add_parser("answers", help="figures and reports of a large sweep, and eval")
answers.add_argument("--store", help="a directory to cache the simulated sweep, which takes minutes to write")
subparsers.add_parser("networks", help="the built-in architectures and the photometric operations")
augmentation = subparsers.add_parser("augmentation", help="each augmentation, against a DataLoader")
augmentation.add_argument("--only", nargs="+", default=[""], help="select rows by substrings of their fields")
augmentation.add_argument("--resolutions", type=int, nargs="+", default=[64, 224])
augmentation.add_argument("--workers", type=int, default=1, help="the DataLoader's worker processes")
optimisers = subparsers.add_parser("optimisers", help="one update of each optimiser, against torch or timm")
optimisers.add_argument("--archs", nargs="+", default=["resnet50", "vit_tiny_patch16_224"])
optimisers.add_argument("--repeats", type=int, default=5)
datasets = subparsers.add_parser("datasets", help="generating, opening and staging datasets, at two sizes")
datasets.add_argument("--data", required=True, help="a dataset to corrupt, with 3 classes of 10 images")
stylize = subparsers.add_parser("stylize", help="AdaIN on generated images, against plain loops")
stylize.add_argument("--styles", required=True)
stylize.add_argument("--decoder", required=True)
stylize.add_argument("--images", type=int, nargs="+", default=[50, 500])
experiments = subparsers.add_parser("experiments", help="each experiment's demo, and a larger one")
experiments.add_argument("--only", nargs="+", metavar="SWEEP")
experiments.add_argument("--scales", type=int, nargs="+", default=[1, 10])
human = subparsers.add_parser("human", help="the human benchmark for 1 and 10 networks, and its statistics")
human.add_argument("--data", required=True, help="the benchmark's images and decisions")
human.add_argument("--network", default="timm:mobilenetv3_small_100.lamb_in1k")
human.add_argument("--datasets", nargs="+")
human.add_argument("--counts", type=int, nargs="+", default=[1, 10])
measures = subparsers.add_parser("measures", help="probes, neighbours, dimensionality and CKA")
measures.add_argument("--only", default="", help="select rows by a substring of their names")
seeds = subparsers.add_parser("seeds", help="--seeds auto against uniform seeding, on simulated sweeps")
seeds.add_argument("--only", nargs="+", metavar="SURFACE")
seeds.add_argument("--repeats", type=int, default=100)
for subparser in subparsers.choices.values():
    subparser.add_argument("--json", action="store_true")

options = vars(parser.parse_args())
as_json = options.pop("json")
module = importlib.import_module(f"benchmarks.{options.pop('name').replace('-', '_')}")
rows: Iterable[BenchmarkRow] = module.run_benchmark(**options)
if as_json:
    print(json.dumps(list(rows), indent=2))
else:
    for index, row in enumerate(rows):
        if index == 0:
            print(f"{'':80}{'ours':>12}{'peer':>12}{'ratio':>8}  unit")
        value, peer_value, ratio = (
            "-" if row[key] is None else f"{row[key]:,.2f}" for key in ("ours", "peer", "ratio")
        )
        print(f"{row['work']:80}{value:>12}{peer_value:>12}{ratio:>8}  {row['unit']}", flush=True)
        if "kernels_dropped" in row:
            print(f"    dropped {row['kernels_dropped']}")
