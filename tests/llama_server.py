"""The real llama.cpp, from PATH, serving one file on a port of this machine."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time

import numpy as np
import pytest
import requests


def program(name):
    return shutil.which(name) or pytest.skip(f"needs llama.cpp's {name} on PATH: see `make llama-cpp`")


class Server:
    def __init__(self, port):
        self.url, self.session = f"http://127.0.0.1:{port}", requests.Session()
        self.session.trust_env = False  # No proxy.

    def ask(self, route, **body):
        response = self.session.post(f"{self.url}/{route}", json=body)
        assert response.ok, response.text
        return response.json()

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.session.get(f"{self.url}/health").ok

    def encode(self, text, specials=False):
        """With the start token, if the file asks for one."""
        return self.ask("tokenize", content=text, add_special=True, parse_special=specials)["tokens"]

    def encode_chat(self, messages):
        return self.encode(self.ask("apply-template", messages=messages)["prompt"], specials=True)

    def greedy(self, prompt, count, **more):
        return self.ask("completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True, **more)

    def log_probs(self, prompt, count, vocabulary):
        """The greedy tokens, and the log-probabilities of all tokens at each step."""
        reply = self.greedy(prompt, count, n_probs=vocabulary)
        steps = [sorted(step["top_logprobs"], key=lambda t: t["id"]) for step in reply["completion_probabilities"]]
        return reply["tokens"], np.array([[token["logprob"] for token in step] for step in steps])


@contextlib.contextmanager
def serving(path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline --threads 1 --parallel 1 --ctx-size 256 --no-warmup --fit off"
    flags += " --flash-attn off --cache-type-k f32 --cache-type-v f32"  # So that only the weights are rounded.
    command, server = [program("llama-server"), "--model", path, *flags.split()], Server(port)
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not server.is_ready():
                assert process.poll() is None, (log.seek(0), log.read().decode(errors="replace")[-3000:])[1]
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
