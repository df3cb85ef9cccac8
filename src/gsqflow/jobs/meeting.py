"""How the processes of one job reach each other: through files in a folder. Free of torch."""

import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from select import select

POLL_SECONDS = 0.2
# Files in that folder. UNSAVED appears once the processes have work that a stop must save.
STOP, UNSAVED, OUTCOME = "stop", "unsaved", "outcome"
# The others wait for as long as rank 0 takes to write a checkpoint.
PATIENCE = timedelta(hours=2)
BACKENDS = {False: "gloo", True: "cpu:gloo,cuda:nccl"}  # by whether there are GPUs
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# For processes on one machine, which meet through files and open no port to the network. This
# overrides the user's environment, where a cluster often names its fast interface.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    # Seconds that torchrun leaves for a checkpoint after a signal. Its default is 30.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600",
}


def on_request(file: Path, act: Callable[[], None]) -> None:
    """Call `act` from another thread once the file appears."""

    def watch() -> None:
        while not file.exists():
            time.sleep(POLL_SECONDS)
        act()

    threading.Thread(target=watch, daemon=True).start()


def end_with_the_job() -> None:
    """End at once when the job's own process has gone, which closes our standard input."""
    select([sys.stdin], [], [])
    os._exit(1)
