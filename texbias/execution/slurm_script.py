"""Converts a `--slurm` file to a batch script, and submits it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from texbias.errors import InputError
from texbias.io.files import sanitize_file_name
from texbias.io.yaml_file import load_yaml

_DEFAULT_MAX_REQUEUES = 100

# How long before the time limit a job starts to save its checkpoints.
_STOP_SECONDS = 60

# The options of sbatch that the script sets, or that would start no sweep or several.
_RESERVED_OPTIONS = re.compile(
    r"ntasks.*|array|chdir|export.*|(no-)?requeue|open-mode|signal|wrap|wait|test-only|parsable|quiet"
)


@dataclass(frozen=True)
class SlurmConfig:
    options: Mapping[str, str | None]  # sbatch's long options; None for one that takes no value
    setup_commands: Sequence[str]
    max_requeues: int
    stop_seconds: int


def load_slurm_config(path: Path) -> SlurmConfig:
    if not path.is_file():
        raise InputError(f"There is no Slurm file {path}. cluster/slurm.yaml is an example.")
    content = load_yaml(path, yaml.CBaseLoader)  # as strings: in YAML 1.1, 12:00:00 is the integer 43200
    try:
        return _parse_config(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_config(content: object) -> SlurmConfig:
    if not isinstance(content, dict):
        raise InputError("expected a YAML mapping of sbatch's long options, such as `partition: gpu`.")
    settings = {key.removeprefix("--").replace("_", "-"): value for key, value in content.items()}
    setup = settings.pop("setup", "")
    setup_commands = setup.splitlines() if isinstance(setup, str) else setup
    if not isinstance(setup_commands, list) or not all(isinstance(line, str) for line in setup_commands):
        raise InputError("setup must be a list of shell commands. Quote a command that contains `: `.")
    max_requeues = str(settings.pop("max-requeues", _DEFAULT_MAX_REQUEUES))
    if not max_requeues.isdecimal():
        raise InputError(f"max-requeues must be a non-negative integer, got {max_requeues!r}.")
    for name, value in settings.items():
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise InputError(f"{name!r} is not the name of a long option of sbatch.")
        if _RESERVED_OPTIONS.fullmatch(name):
            raise InputError(f"{name} cannot be set: texbias runs one task on each node, and requeues it.")
        if not (isinstance(value, str) and value and value.isprintable()):
            raise InputError(f"{name} must have one value on one line, got {value!r}.")
    options = {
        name: None if value.lower() == "true" else value
        for name, value in settings.items()
        if value.lower() != "false"
    }
    # A short job must have time to train before the signal, which Slurm may send a minute early.
    stop_seconds = min(_STOP_SECONDS, (parse_time_limit(settings.get("time", "0")) or sys.maxsize) // 4)
    return SlurmConfig(options, setup_commands, int(max_requeues), stop_seconds)


def parse_time_limit(text: str) -> int:
    """Return the seconds of sbatch's `--time`, or 0 for no limit."""
    if text.lower() in ("infinite", "unlimited"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise InputError(f"time must be MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, got {text!r}.")
    values = [int(value) for value in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(values) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(value * unit for value, unit in zip(values, units, strict=False))


def build_batch_script(
    config: SlurmConfig, sweep_name: str, output_directory: Path, driver_arguments: Sequence[str]
) -> str:
    """`driver_arguments` are Python's. Directives, which sbatch parses itself, get no path or raw name."""
    options = {
        "job-name": sanitize_file_name(sweep_name),
        "nodes": "1",
        **config.options,
        "ntasks-per-node": "1",
        "signal": f"TERM@{config.stop_seconds}",
        "requeue": None,
        "open-mode": "append",
    }
    task_command = [sys.executable, "-m", "texbias.execution.slurm_task", str(output_directory.absolute())]
    lines = [
        "#!/bin/bash",
        *(_format_directive(name, value) for name, value in options.items()),
        "set -e",
        *config.setup_commands,
        f"cd {shlex.quote(str(Path.cwd()))}",
        "# Ray's token exists only in the environment of this job's processes.",
        "set +x",
        "export RAY_AUTH_TOKEN=$(od -An -v -N32 -tx1 /dev/urandom | tr -d ' \\n')",
        'exec srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --export=ALL \\',
        "  --kill-on-bad-exit=0 --wait=60 \\",
        f"  {shlex.join([*task_command, str(config.max_requeues)])} \\",
        f"  {shlex.join(driver_arguments)}",
    ]
    return "\n".join(lines) + "\n"


def _format_directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    # Unlike a shell, sbatch interprets a backslash inside single quotes.
    return f"#SBATCH --{name}={shlex.quote(value.replace('\\', '\\\\'))}"


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise InputError(
            "--slurm needs sbatch, which is not on PATH. Run the command on the cluster's login node, "
            "or add --dry-run to print the script."
        )


def submit_batch_script(script: str) -> tuple[str, str]:
    """Return the job's id, and sbatch's warnings."""
    environment = dict(os.environ)
    if "SLURM_JOB_ID" in environment:  # the new job must not inherit this job's allocation
        names = [name for name in environment if re.match(r"SLURM_(?!CONF|CLUSTERS$|JWT)", name)]
        environment = {name: value for name, value in environment.items() if name not in names}
    process = subprocess.run(
        ["sbatch", "--parsable", "--export=ALL"],  # unlike a directive, this overrides SBATCH_EXPORT
        input=os.fsencode(script),
        capture_output=True,
        env=environment,
    )
    lines = process.stderr.decode(errors="replace").splitlines()
    messages = "; ".join(re.sub(r"^sbatch: (error: |fatal: )?", "", line) for line in lines if line.strip())
    if process.returncode:
        raise InputError(f"Slurm refused the job: {messages or f'sbatch exited with {process.returncode}'}")
    return process.stdout.decode(errors="replace").split()[-1].partition(";")[0], messages
