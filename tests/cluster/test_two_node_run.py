"""One run with gpus=2 on a Ray cluster of two machines, each with one core."""

import os
import shutil
from contextlib import closing

import pytest
import torch

from tests.cluster.namespaces import NamespaceNetwork
from tests.support import (
    build_sweep_command,
    make_dataset,
    make_worker,
    read_mlflow_runs,
    run_command,
    train_run,
    write_stimuli,
    write_synset_dataset,
)

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("/usr/sbin/sshd"), reason="needs root and sshd"),
]


def test_run_on_two_nodes_matches_single_process(tmp_path):
    dataset_path, stimuli = write_synset_dataset(tmp_path / "photos"), write_stimuli(tmp_path / "stimuli")
    variables, fields = ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={'0' * 64}"], {"steps": 10, "lr": 0.002}
    with closing(NamespaceNetwork(tmp_path, ["head", "worker"])) as network:
        head, worker = map(network.boot_machine, network.addresses)
        head_options = ["--head", "--include-dashboard=false"]
        for machine, options in ((head, head_options), (worker, [f"--address={head.address}:6379"])):
            (machine.home_directory / "ray_bootstrap_config.yaml").write_text("{}")  # no metadata queries
            options += [
                "--num-cpus=1",
                "--object-store-memory=100000000",
                f"--node-ip-address={machine.address}",
            ]
            run_command(
                machine.build_command(
                    *variables, f"PYTHONPATH={head.working_directory}", "ray", "start", *options
                )
            )

        def run_sweep(gpus, expected_status):
            command = build_sweep_command(dataset_path, stimuli, tmp_path / "results", gpus=gpus, **fields)
            prefix = [*variables, f"PYTHONPATH={head.working_directory}", f"RAY_ADDRESS={head.address}:6379"]
            return run_command(head.build_command(*prefix, *command, "--plain"), expected_status)

        assert "gpus=4 is not possible: the cluster can have at most 2" in run_sweep(4, 2).stderr
        run_sweep(2, 0)
    (run,) = read_mlflow_runs(tmp_path / "results")
    data = make_dataset(dataset_path, tmp_path / "cache")
    expected = train_run(
        data, make_worker(stimuli, tmp_path / "cache", plain=True), lr_wd=1e-4, part_size=4, **fields
    )
    assert run.data.tags["rank_count"] == "2"
    torch.testing.assert_close(torch.load(run.data.tags["weights"]), expected.copy_weights())
