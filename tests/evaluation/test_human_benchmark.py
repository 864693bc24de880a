import gc
import json
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

from tests.evaluation.benchmark_files import build_network, write_benchmark
from tests.support import run_cli_in_process
from texbias import Classifier, InputError, evaluate
from texbias.analysis.human_benchmark import ScoredModel, score_human_benchmark
from texbias.data.loading.augment import IMAGENET_MEAN, IMAGENET_STD
from texbias.data.sources.benchmark_decisions import PeopleTrials, Trials
from texbias.data.sources.human_benchmark import CATEGORIES, DATASETS
from texbias.data.sources.synsets import list_output_superclasses
from texbias.evaluation import benchmark_inference
from texbias.evaluation.benchmarks import evaluate_benchmark
from texbias.evaluation.model_resolver import NamedClassifier
from texbias.measures import human_images
from texbias.measures.human_scores import SCORE_NAMES, count_without_resampling, score_condition
from texbias.measures.image_sets import Benchmark

SCORES = list(SCORE_NAMES)


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXBIAS_HUMAN_BENCHMARK", str(tmp_path / "absent"))
    monkeypatch.setenv("TEXBIAS_OUT", str(tmp_path / "results"))


@pytest.fixture
def root(tmp_path):
    return write_benchmark(tmp_path / "toolbox")


def get_responses(result):
    return [[trials.responses.tolist() for trials in model.trials.values()] for model in result.models]


def test_published_decisions_give_the_published_scores(real_data):
    result = evaluate_benchmark(real_data / "human-benchmark")
    expected = {
        "people": [0.722815, 0.006566, 0.808542, 0.431216],
        "simclr_resnet50x1": [0.595670, 0.080321, 0.666788, 0.179235],
        "resnet50": [0.558820, 0.087165, 0.664940, 0.208339],
    }
    assert result.table.model.tolist() == list(expected) and not result.table.partial.any()
    assert result.table[SCORES].to_numpy() == pytest.approx(np.array(list(expected.values())), abs=1e-6)
    by_dataset = result.datasets.set_index(["model", "dataset"]).loc["resnet50", SCORES]
    assert by_dataset.loc["edge"].tolist() == pytest.approx([0.1375, 0.547547, 0.2575, 0.036259], abs=1e-6)
    assert by_dataset.error_consistency["cue-conflict"] == pytest.approx(0.067997, abs=1e-6)
    assert result.conditions.query("model == 'people'").scored.sum() == 46
    for table in result.tables.values():
        for name in SCORES:
            assert table[name].between(table[f"{name}_low"] - 1e-9, table[f"{name}_high"] + 1e-9).all()
    assert result.differences.error_consistency[0] == pytest.approx(0.208339 - 0.179235, abs=2e-6)


def test_condition_scores_match_scikit_learn():
    from sklearn.metrics import cohen_kappa_score

    *people, model = np.random.default_rng(0).random((4, 40)) < [[0.9], [0.7], [0.8], [0.4]]
    scores = score_condition(model[None], np.array(people), count_without_resampling)
    expected = np.mean([cohen_kappa_score(model, person) for person in people])
    assert scores["error_consistency"].item() == pytest.approx(expected)
    perfect = np.ones((2, 5), dtype=bool)
    assert score_condition(None, perfect, count_without_resampling)["error_consistency"].item() == 1


def simulate_sample(random):
    """Return observers on 160 new images of each of eight conditions. Their errors share a difficulty."""
    conditions = np.repeat(DATASETS["low-pass"].conditions, 160)
    difficulty, image_ids = random.normal(size=len(conditions)), np.arange(len(conditions)).astype(str)
    is_correct = difficulty + random.normal(size=(6, len(conditions))) < [
        [1],
        [1.1],
        [0.9],
        [1],
        [0.8],
        [0.2],
    ]
    reference = Trials(image_ids, image_ids, np.full(len(conditions), "cat"), conditions, conditions)
    models = [
        ScoredModel(name, {"low-pass": replace(reference, responses=np.where(row, "cat", "na"))})
        for name, row in zip("ab", is_correct[4:], strict=True)
    ]
    return score_human_benchmark(models, {"low-pass": PeopleTrials(reference, is_correct[:4], "")})


@pytest.mark.cluster
def test_intervals_cover_the_mean_over_image_samples():
    results = [simulate_sample(np.random.default_rng(seed)) for seed in range(100)]
    rows = pd.concat(
        [
            pd.concat([evaluation.table, evaluation.differences[:1].assign(model="a-b")])
            for evaluation in results
        ]
    )
    for name in SCORES:
        expected = rows.groupby("model")[name].transform("mean")
        coverage = expected.between(rows[f"{name}_low"], rows[f"{name}_high"]).groupby(rows.model).mean()
        assert coverage.min() >= 0.88, name


def test_decisions_equal_a_plain_loop_and_survive_the_csv_files(root, tmp_path):
    network, written = build_network(), tmp_path / "written"
    torch.save(network.state_dict(), checkpoint := tmp_path / "my_net.pt")
    options = "--benchmark", "human", "--json", "--stimuli", root
    arch = "--arch", "tests.evaluation.benchmark_files:build_network"
    direct = json.loads(
        run_cli_in_process("eval", checkpoint, *arch, *options, "--decisions", written).stdout
    )
    assert direct["models"][1]["partial"] == "2 of 17 datasets, not the published people"
    assert json.loads(run_cli_in_process("eval", written, *options).stdout)["datasets"] == direct["datasets"]

    superclasses, responses = np.array(list_output_superclasses()), set()
    for file in written.glob("*/*.csv"):
        assert file.name.startswith(f"{file.parent.name}_") and file.name.endswith("_session-1.csv")
        for row in pd.read_csv(file).itertuples():
            (path,) = (root / "datasets" / file.parent.name).rglob(row.imagename)
            image = functional.to_tensor(functional.resize(Image.open(path).convert("RGB"), 224))
            probabilities = network(functional.normalize(image, IMAGENET_MEAN, IMAGENET_STD)[None])[
                0
            ].softmax(0)
            assert row.object_response == max(
                CATEGORIES, key=lambda name: probabilities[superclasses == name].mean()
            )
            assert file.parent.name == "edge" or f"_{row.condition}_{row.category}_" in row.imagename
            responses.add(row.object_response)
    assert len(responses) > 3


def test_images_are_decoded_once_and_only_unchanged_decisions_are_reused(root, tmp_path, monkeypatch):
    decoded, shards = [], []
    decode, decide = human_images.decode_stimulus, benchmark_inference._decide_shard
    monkeypatch.setattr(human_images, "decode_stimulus", lambda path: decoded.append(path) or decode(path))
    monkeypatch.setattr(benchmark_inference, "_decide_shard", lambda *args: shards.append(1) or decide(*args))
    monkeypatch.setattr("texbias.data.loading.staging.estimate_bytes", lambda *_: 0)

    def count_shards(models):
        shards.clear()
        return get_responses(evaluate_benchmark(models, stimuli=root)), len(shards)

    models = {"a": build_network(), "b": build_network(seed=1)}
    expected, count = count_shards(models)
    assert count == 4 and len(decoded) == len(set(decoded)) == 24
    assert count_shards(models) == (expected, 0)
    damaged = next((tmp_path / "results/cache/decisions").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:100] + b"!" + damaged.read_bytes()[101:])
    assert count_shards(models) == (expected, 1)
    assert count_shards(Classifier(models["a"], mean=[0.5] * 3))[1] == 2
    models["a"].register_forward_hook(lambda _module, _inputs, logits: -logits)
    assert count_shards(models["a"])[1] == 2
    shutil.copy(root / "datasets/edge/cat/cat0.png", root / "datasets/edge/cat/cat3.png")
    assert count_shards(models["b"])[1] == 1


def test_one_network_is_in_memory_at_a_time(root, tmp_path, monkeypatch):
    references, create = [], benchmark_inference.InferenceModel

    def create_network(classifier):
        gc.collect(1)
        assert not any(reference() for reference in references)
        network = create(classifier)
        references.extend(map(weakref.ref, (classifier, network)))
        return network

    monkeypatch.setattr(benchmark_inference, "InferenceModel", create_network)
    images = {"edge": human_images.create_image_set(list(map(str, root.rglob("cat?.png"))), None)}
    benchmark = Benchmark(images, human_images.list_categories, human_images.decide_categories)
    models = (NamedClassifier(str(seed), Classifier(build_network(seed=seed))) for seed in range(3))
    assert len(benchmark_inference.compute_decisions(models, benchmark, tmp_path)) == len(references) / 2 == 3


def test_models_on_different_datasets_are_ranked_apart_and_paired_on_shared_ones(root, tmp_path):
    for dataset, person, name in (("colour", 1, "both"), ("edge", 1, "both"), ("edge", 1, "$one$")):
        text = (root / f"raw-data/{dataset}/{dataset}_subject-01_session_1.csv").read_text()
        (root / f"raw-data/{dataset}/{dataset}_{name}.csv").write_text(
            text.replace(f"subject-0{person}", name)
        )
    result = evaluate_benchmark(root / "raw-data")
    assert result.table.model.tolist() == ["people", "both", "people", "$one$"]
    assert result.table.dataset_count.tolist() == [2, 2, 1, 1]
    assert result.differences.dataset.tolist() == ["overall", "edge"]
    assert not result.differences.filter(regex="consistency|accuracy").to_numpy().any()
    output = run_cli_in_process("eval", root, "--benchmark", "human", "-o", tmp_path / "figure.svg").stdout
    assert "A partial score is not the benchmark's" in output
    assert "partial: 1 of 17 datasets" in (tmp_path / "figure.svg").read_text()
    assert "Range of the people" in (tmp_path / "figure.curves.svg").read_text()
    people_file = root / "raw-data/edge/edge_subject-01_session_1.csv"
    failure = run_cli_in_process("eval", root, "--benchmark", "human", "-o", people_file, expected_status=2)
    assert "would overwrite input" in failure.stderr


def test_measure_gives_the_benchmarks_scores(root, stimuli):
    classifier = Classifier(build_network(3), resolution=16, classes=["cat", "dog", "airplane"])
    (record,) = evaluate(classifier, stimuli, measures=f"human(path={str(root)!r})").to_records()
    expected = evaluate_benchmark(classifier, stimuli=root).table.iloc[1]
    assert "3 of 16 classes" in expected.partial and 0 < expected.ood_accuracy < 1
    assert [record[f"partial_human_{name}"] for name in SCORES] == pytest.approx(expected[SCORES].tolist())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[:-1], "lacks 1 of the 12 images"),
        (lambda lines: [*lines, lines[-1]], "line 14: model has a second trial"),
        (lambda lines: [line.replace(",bw,", ",grey,") for line in lines], "no condition 'grey'"),
        (lambda lines: [line.replace(",bw,", ",CR,") for line in lines], "another category or condition"),
        (lambda lines: [line.replace(",cat,cat,", ",cats,cat,") for line in lines], "Did you mean cat"),
        (lambda lines: lines[:1], "no trials"),
    ],
)
def test_invalid_decisions_are_refused(edit, message, root, tmp_path):
    text = (root / "raw-data/colour/colour_subject-01_session_1.csv").read_text()
    (file := tmp_path / "colour_model.csv").write_text(
        "\n".join(edit(text.replace("subject-01", "model").split("\n")))
    )
    with pytest.raises(InputError, match=message):
        evaluate_benchmark(file, people=[root])


def test_missing_inputs_are_named(root):
    network = build_network()
    with pytest.raises(InputError, match="texbias fetch human-benchmark"):
        evaluate_benchmark(network)
    with pytest.raises(InputError, match="for sketch"):
        evaluate_benchmark(network, stimuli=root, datasets="edge,sketch")
    with pytest.raises(InputError, match="1 of the human benchmark's categories"):
        evaluate_benchmark(Classifier(build_network(2), classes=["cat", "square"]), stimuli=root)
    (root / "datasets/edge/cat/cat0.png").unlink()
    with pytest.raises(InputError, match="lacks 1 of the 12 images that the people saw, such as cat0"):
        evaluate_benchmark(network, stimuli=root)


def check_workers(root, tmp_path):
    pytest.importorskip("ray")
    import ray

    from texbias.execution.ray_pool import RayPool

    models = {str(seed): build_network(seed=seed) for seed in range(3)}
    with RayPool(2) as pool:
        result = evaluate_benchmark(models, stimuli=root, out=tmp_path / "workers", pool=pool)
        assert ray.is_initialized()
        with pytest.raises(InputError, match=r"^The network has 0 of"):
            pool.submit(human_images.list_categories, [])()
    assert not ray.is_initialized()
    assert get_responses(result) == get_responses(evaluate_benchmark(models, stimuli=root))


@pytest.mark.cluster
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="one GPU has one worker")
def test_ray_workers_give_the_same_decisions(root, tmp_path):
    check_workers(root, tmp_path)


@pytest.mark.gpu
@pytest.mark.cluster
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_workers_give_the_same_decisions(root, tmp_path):
    check_workers(root, tmp_path)
