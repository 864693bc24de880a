"""A sweep scores a network as `texbias eval` does."""

import copy

import pytest
import torch

from tests.support import DEVICE, make_dataset, make_worker, train_run
from texbias.evaluation.classifier_evaluator import ClassifierEvaluator
from texbias.models.build import build_model
from texbias.models.classifier import Classifier
from texbias.models.precision import use_float32


@pytest.mark.parametrize("plain", [False, True])
def test_a_sweep_and_eval_compute_the_same_logits(dataset_path, stimuli, tmp_path, plain):
    calls = []

    def record_logits(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and not module.training and len(output) == 48:  # the stimuli
            flags = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
            calls.append((output.cpu(), flags))

    worker = make_worker(stimuli, tmp_path, device=DEVICE.type, plain=plain)
    with torch.nn.modules.module.register_module_forward_hook(record_logits):
        run = train_run(make_dataset(dataset_path, tmp_path), worker, steps=10)
        model, result = build_model("small_cnn", 3, 24), run.get_result()
        model.load_state_dict(run.copy_weights())
        evaluator = ClassifierEvaluator(worker.stimuli.stimuli)
        decisions, _ = evaluator.score_classifier(Classifier(model, 24, classes=result.outputs))
    (sweep_logits, sweep_flags), (eval_logits, eval_flags) = calls
    assert sweep_flags == eval_flags == ("ieee", "ieee")
    # --plain uses another memory layout, which changes the order of sums.
    torch.testing.assert_close(sweep_logits, eval_logits, atol=1e-5 * plain, rtol=1e-5 * plain)
    assert decisions.items() <= set(zip(worker.stimuli.stimuli.names, result.decisions, strict=True))


def test_the_users_precision_is_overridden_and_restored():
    matmul = torch.backends.cuda.matmul
    original, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    with use_float32():
        inside = matmul.fp32_precision
    restored, matmul.fp32_precision = matmul.fp32_precision, original
    assert (inside, restored) == ("ieee", "tf32")


@pytest.mark.gpu
def test_float32_is_not_tf32():
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.Flatten(), torch.nn.Linear(12544, 64))
    inputs = torch.randn(64, 64, 16, 16)
    expected = copy.deepcopy(model).double()(inputs.double())

    def compute_error():
        return (model.cuda()(inputs.cuda()).cpu() - expected).norm() / expected.norm()

    torch.set_float32_matmul_precision("high")
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), use_float32():
            assert compute_error() < 1e-5
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
