"""A real Ollama from PATH, on loopback, with a home of its own and its cloud features off."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection

from support.needs import lacking


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
        }

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, name, messages, most_tokens=4, **request):
        options = {"num_predict": most_tokens, "temperature": 0, "num_thread": 1, "num_ctx": 512}
        request |= {"model": name, "messages": messages, "stream": False, "options": options}
        return self.call("POST", "/api/chat", json.dumps(request))

    def prompt(self, name, messages):
        reply = self.chat(name, messages, _debug_render_only=True)
        return reply["_debug_info"]["rendered_template"]

    def call(self, method, path, body=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=300)
        try:
            connection.request(method, path, body)
            return json.load(connection.getresponse())
        finally:
            connection.close()


@contextmanager
def serving(home):
    if not shutil.which("ollama"):
        lacking("ollama isn't on PATH")
    ollama = Ollama(home)
    with (home / "ollama.log").open("w") as log:
        server = subprocess.Popen(
            ["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log
        )
    try:
        while True:
            assert server.poll() is None, (home / "ollama.log").read_text()
            try:
                ollama.call("GET", "/api/version")
                break
            except ConnectionError:
                time.sleep(0.1)
        yield ollama
    finally:
        server.terminate()
        server.wait()
