import pytest

from texbias.models.footprint import measure_footprint
from texbias.storage.result import GUARDED_CONVOLUTIONS_KEY
from texbias.storage.reuse import ReuseRequirements, StoredTraining


@pytest.mark.parametrize(
    ("changes", "is_narrow", "expected_work"),
    [
        ({}, True, "train"),
        ({}, False, "copy"),
        ({GUARDED_CONVOLUTIONS_KEY: "true"}, True, "copy"),
        ({"precision": "float32"}, True, "copy"),
        ({"device": "H100", "scoring_revision": "2"}, True, "copy"),
    ],
)
def test_training_with_faulty_cpu_gradients_is_not_reused(changes, is_narrow, expected_work):
    environment = {"device": "CPU", "precision": "bfloat16"} | changes
    training = StoredTraining("finished", {}, environment, True, "intact")
    assert ReuseRequirements(has_narrow_convolution=is_narrow).get_required_work(training) == expected_work


@pytest.mark.parametrize(
    ("resolution", "readout", "expected"), [(16, "none", True), (17, "none", False), (16, "linear", False)]
)
def test_planning_finds_a_trained_convolution_with_a_narrow_input(resolution, readout, expected):
    assert measure_footprint("resnet18", 2, resolution, 2, readout).has_narrow_convolution == expected
