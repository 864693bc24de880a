"""Serving MLflow's web UI on loopback."""

import os
import socket
import sys
from pathlib import Path

from texbias.errors import InputError
from texbias.tracking.store import TrackingStore, resolve_store_uri


def serve_ui(output_directory: Path, port: int) -> None:
    """Exec MLflow's server, so that signals reach it directly. A store on a tracking server needs none."""
    uri = resolve_store_uri(output_directory)
    if uri.startswith(("http://", "https://")):
        print("The runs are on the MLflow server that MLFLOW_TRACKING_URI names. Open it in a browser.")
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port} ({error.strerror}). Choose another with --port."
        ) from None
    TrackingStore(output_directory)  # updates the artifact paths if the directory has moved
    print(f"MLflow is starting at http://127.0.0.1:{port} (Ctrl-C stops it)", flush=True)
    # The URI may contain a password, which other users could read from the command line.
    environment = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    command += ["--artifacts-destination", (output_directory / "artifacts").resolve().as_uri()]
    os.execve(sys.executable, command, os.environ | environment)
