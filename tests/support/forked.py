"""The real commands, forked from a process that has imported everything.

Imports take two thirds of a tiny run. Only the start of a Python process is replaced here, so a
run still has its own session, a fork server and a process for each job, which signals can kill.
"""

import gc
import json
import multiprocessing
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gsqflow

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "snakemake.cli",
        "transformers.models.llama.modeling_llama",
        "transformers.quantizers.quantizer_compressed_tensors",
        *(module.name for module in pkgutil.walk_packages(gsqflow.__path__, "gsqflow.")),
    ]
)


class ForkedCommand:
    """What the tests use of `subprocess.Popen`, for `gsqflow` and `snakemake`."""

    def __init__(self, command, folder, environment):
        self._output, writer = CONTEXT.Pipe(duplex=False)
        self._printed = b""
        arguments = list(map(str, command)), folder, environment, writer
        self._process = CONTEXT.Process(target=_run_command, args=arguments)
        self._process.start()
        self.pid = self._process.pid
        writer.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self._process.join()

    def communicate(self, timeout=None):
        while True:
            if not select.select([self._output], [], [], timeout)[0]:
                raise TimeoutError(self._printed.decode())
            if not (received := os.read(self._output.fileno(), 1 << 16)):
                self.wait()
                return self._printed.decode(), None
            self._printed += received


def _run_command(command, folder, environment, output):
    from gsqflow import cli
    from gsqflow.jobs import server

    gc.freeze()
    os.setsid()
    # As at a terminal, even if the tests run under nohup or in the background.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    _set_environment(environment)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    output.close()
    if "TEST_FAULT" in environment:
        runpy.run_path(str(Path(__file__).parent / "faults/sitecustomize.py"))
    server.subprocess = SimpleNamespace(Popen=_WaitingServer().start, PIPE=subprocess.PIPE)
    if Path(command[0]).name == "snakemake":
        _run_snakemake(command)
    sys.argv = command
    cli.main()


def _set_environment(environment):
    os.environ.clear()
    os.environ.update(environment)


def _run_snakemake(command):
    from snakemake import cli

    sys.argv = command
    cli.main()


class _WaitingServer:
    """It is forked before the run begins, so that it inherits none of its locks and threads."""

    def __init__(self):
        self._channel, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            self._channel.close()
            try:
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

    @staticmethod
    def _serve(channel):
        from gsqflow.jobs import protocol, server

        request, descriptors, _, _ = socket.recv_fds(channel, 1 << 20, 1)
        if request:
            stages, family, environment = json.loads(request)
            _set_environment(environment)
            os.dup2(channel.fileno(), protocol.LIFELINE)
            server.serve(socket.socket(fileno=descriptors[0]), Path(stages), family)

    def start(self, command, stdin, pass_fds, env):
        socket.send_fds(self._channel, [json.dumps([*command[-2:], env]).encode()], pass_fds)
        return self

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)

    def communicate(self):
        self._channel.close()
        os.waitpid(self._pid, 0)
