"""SGLang's HTTP server on loopback, watched by site/spy.py."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time

import requests

from tests.engines.sglang import model

ARGUMENTS = (
    "--device cpu --dtype float32 --attention-backend torch_native "
    "--disable-decode-cuda-graph --disable-prefill-cuda-graph "
    "--max-total-tokens 4096 --context-length 256 --max-running-requests 24 "
    "--watchdog-timeout 900 --skip-server-warmup --sleep-on-idle --served-model-name model "
    "--random-seed 7 --host 127.0.0.1"
)
FEATURES = "--chunked-prefill-size 16 --enable-mixed-chunk --enable-custom-logit-processor"
START_SECONDS = 900
DEFAULTS = {
    "return_logprob": False,
    "top_logprobs_num": 0,
    "logprob_start_len": -1,
    "return_sampling_mask": False,
}
_numbers = itertools.count()


class Server:
    def __init__(self, folder, port):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"

    def post(self, path, body):
        return requests.post(self.url + path, json=body, timeout=900)

    def generate(self, bodies, prefix="plain"):
        """Send these bodies of /generate as one batch, so that they run side by side."""
        bodies = [DEFAULTS | {"rid": f"{prefix}-{next(_numbers)}"} | body for body in bodies]
        keys = {key for body in bodies for key in body}
        batch = {key: [body.get(key) for body in bodies] for key in keys}
        response = self.post("/generate", batch)
        assert response.ok, response.text
        return response.json()

    def log(self):
        return (self.folder / "log").read_text()

    def steps(self, answer=None, rank=0):
        """What the spy wrote down: all steps, or those in which this answer had a row."""
        lines = (self.folder / f"rank{rank}.jsonl").read_text().splitlines()
        steps = [json.loads(line) for line in lines]
        return [step for step in steps if answer is None or rid(answer) in step["rids"]]

    def sampler_of(self, answer):
        """Who drew the tokens of this answer: "ours" or "stock"."""
        (ours,) = {rid(answer) in step["ours"] for step in self.steps(answer)}
        return "ours" if ours else "stock"


def rid(answer):
    return answer["meta_info"]["id"]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _install_spy(folder):
    info = folder / "spy-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: spy\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nspy = spy:register\n")


@contextlib.contextmanager
def running(folder, arguments="", switch="1", **variables):
    _install_spy(folder)
    port = _free_port()
    server = Server(folder, port)
    env = os.environ | variables
    env["DECODING_SAMPLER"], env["SPY_FOLDER"] = switch, str(folder)
    env["PYTHONPATH"] += f"{os.pathsep}{folder}"
    env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model.folder()]
    command += [*ARGUMENTS.split(), "--port", str(port), *arguments.split()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not all(line in server.log() for line in ("Uvicorn running", "ready to roll")):
            assert process.poll() is None and time.monotonic() < deadline, server.log()[-5000:]
            time.sleep(1)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
