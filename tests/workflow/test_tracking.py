"""What Weights & Biases is sent, as the files of its offline mode hold it."""

import json
import socket
import sys

from support.direct import Direct
from support.tiny import make_model

from gsqflow.driver.tracking import Tracker


def test_nothing_of_this_machine_is_sent(tmp_path, monkeypatch):
    import wandb

    make_model((folder := tmp_path / "secret-folder") / "model", layers=1)
    monkeypatch.setattr(socket, "gethostname", lambda: "secret-host")
    monkeypatch.setattr(sys, "argv", [str(folder / "secret.py"), "--secret-flag"])
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    project = Direct.around(
        folder,
        model=str(folder / "model"),
        output=str(folder / "out"),
        data={"source": str(folder / "calibration.jsonl")},
        distill={"steps": 1, "launcher": "ray", "ray_address": "127.0.0.1:1/secret"},
        slurm={"account": "secret-account"},
        wandb={"project": "p", "mode": "offline"},
    )
    project.output = folder / "out"
    project.finish("layers/000/gumbel")
    monkeypatch.chdir(folder)
    tracker = Tracker(project.survey())
    tracker.start()
    print("secret words")
    tracker.finish(succeeded=True)
    wandb.teardown()

    (run,) = project.output.glob("wandb/offline-run-*")
    # `wandb sync` sends these, and leaves the logs.
    files = [*run.glob("*.wandb"), *(path for path in run.glob("files/**/*") if path.is_file())]
    sent = b"".join(path.read_bytes() for path in files)
    assert b"layer/gumbel/trained_loss" in sent and json.dumps("group_size").encode() in sent
    for private in ("secret", str(tmp_path), sys.prefix, sys.executable):
        assert private.encode() not in sent
