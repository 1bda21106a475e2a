"""`tandemrl ui`."""

import os
import sys

from tandemrl._errors import InputError, without_password
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.tracking import store


def run(parser: Parser, arguments: list[str]) -> None:
    """Serve MLflow's pages for the runs tracked from this folder, on 127.0.0.1."""
    parser.add_argument("--port", metavar="N", type=int, default=5000, help="The port to listen on (default: 5000).")
    port = parser.read(arguments).port
    if not 0 < port < 65536:
        raise InputError(f"port must be between 1 and 65535, not {port}.")
    uri = store.tracking_uri()
    if uri.startswith(("http://", "https://", "databricks")):
        print(f"Runs go to the server in MLFLOW_TRACKING_URI. Open {without_password(uri)}")
        return
    path = store.sqlite_file(uri)
    if path is not None and not path.is_file():
        raise InputError(f"There is no MLflow store at {path.absolute()}. Run this where you ran `tandemrl train`.")
    print(f"Starting MLflow at http://127.0.0.1:{port} (Ctrl-C stops it)", flush=True)
    server = ["server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # Job execution serves MLflow's LLM features, and starts several more processes.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **store.mlflow_environment()}
    environment["MLFLOW_BACKEND_STORE_URI"] = uri  # In an argument, its password would show in the list of processes.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", *server], environment)
