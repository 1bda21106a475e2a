import os
import shutil
import socket
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from studies import QUICK, TOY, X

import tandemrl
from tandemrl._errors import InputError

BINARIES = next((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), None)
INITDB = shutil.which("initdb", path=BINARIES)
pytestmark = pytest.mark.skipif(not (INITDB and find_spec("psycopg")), reason="needs PostgreSQL and psycopg")


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
        Path(folder, "password").write_text("s3cret")
        if owner:
            shutil.chown(folder, "nobody")

        def run(*words):
            subprocess.run(words, check=True, cwd=folder, stdout=subprocess.DEVNULL, **owner)

        run(INITDB, "--pgdata=data", "--username=me", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        control = str(Path(INITDB).with_name("pg_ctl")), "--pgdata=data", "--wait"
        run(*control, "start", "--log=log", f"--options=-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://me:s3cret@127.0.0.1:{port}/postgres"
        finally:
            run(*control, "stop", "--mode=immediate")


def test_a_study_lives_in_postgresql_and_its_password_in_no_file(url, tmp_path, monkeypatch):
    import psycopg

    monkeypatch.chdir(tmp_path)
    options = QUICK | {"space": X | {"sizes": [[1], [2, 2]]}, "storage": url, "study_name": "shared", "track": False}
    tandemrl.tune(TOY, "probes:Payer", trials=4, jobs=2, study_dir="s", **options)
    study = tandemrl.tune(TOY, "probes:Payer", trials=6, study_dir="s", **options)
    with psycopg.connect(url) as connection:
        states = [state for (state,) in connection.execute("select state from trials")]
    assert len(states) == 6 == len({trial.params["x"] for trial in study.optuna.trials})
    assert set(states) <= {"COMPLETE", "PRUNED"} and not (tmp_path / "s" / "study.db").exists()
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    with pytest.raises(InputError, match="give its --storage"):
        tandemrl.tune(TOY, "probes:Payer", study_dir="s", **options | {"storage": None})
    with pytest.raises(InputError, match="Cannot open the storage") as caught:
        tandemrl.tune(TOY, "probes:Payer", **options | {"storage": url.replace("s3cret", "wr0ng")})
    assert "wr0ng" not in str(caught.value)
