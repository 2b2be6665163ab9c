"""A real server process on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]


def wait_until(condition, seconds=120):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = wait_until(self._address, seconds=900)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = self.client_with("secret")

    def client_with(self, key):
        transport = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=transport)

    @property
    def log(self):
        return self._log.read_text()

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"(http://127\.0\.0\.1:\d+)/v1\n", self.log)
        return found and found[1]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_until_idle(self):
        gauges = ("sequences_running", "sequences_waiting", "pages_used")
        wait_until(lambda: not any(self.metric(f"tokenmill_{name}") for name in gauges))


@contextlib.contextmanager
def serving(model, *options, program=("-m", "tokenmill"), **variables):
    command = [sys.executable, *program, "serve", "--model", model, "--port", 0, "--threads", 1, *options]
    environment = {name: value for name, value in os.environ.items() if name != "TOKENMILL_API_KEY"} | variables
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stderr=log, env=environment)
        try:
            server = Server(process, Path(log.name))
            with server.http, server.client:
                yield server
        finally:
            process.kill()
            process.wait()
