"""`vllm serve` on loopback, with and without the switch, and the `openai` client."""

import contextlib
import json
import os
import socket
import subprocess
import time

import openai
import pytest

from tests.engines.vllm.engine import CAPITAL, COUNT, MODEL, SETTINGS

START_SECONDS = 900


@contextlib.contextmanager
def serve(folder, switch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["vllm", "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    for name, value in SETTINGS.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    env = {name: value for name, value in os.environ.items() if name != "DECODING_SAMPLER"}
    log = folder / "server.log"
    with log.open("w") as out:
        server = subprocess.Popen(command, env=env | switch, stdout=out, stderr=out)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(1)
        yield client, log
    finally:
        server.terminate()
        server.wait()


def complete(client, prompt=COUNT, xargs=None, **fields):
    fields = {"temperature": 0, "max_tokens": 4} | fields
    body = {"vllm_xargs": xargs}
    return client.completions.create(model=MODEL, prompt=prompt, extra_body=body, **fields)


def answers(client):
    """The texts and the log-probs of a completion and of a streamed chat."""
    (choice,) = complete(client, CAPITAL, frequency_penalty=1.5, logprobs=2).choices
    chunks = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Name a colour."}],
        temperature=0,
        max_tokens=3,
        logprobs=True,
        top_logprobs=2,
        stream=True,
    )
    parts = [chunk.choices[0] for chunk in chunks]
    best = [top for p in parts if p.logprobs for x in p.logprobs.content for top in x.top_logprobs]
    texts = [choice.text, "".join(p.delta.content or "" for p in parts), *(x.token for x in best)]
    return texts, [*choice.logprobs.token_logprobs, *(x.logprob for x in best)]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("stock"), {}) as (client, log):
        plain = complete(client, xargs={"no_repeat_ngram_size": 2}).choices[0].text
        return {"answers": answers(client), "plain": plain, "log": log.read_text()}


@pytest.fixture(scope="module")
def server(stock, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("ours"), {"DECODING_SAMPLER": "1"}) as started:
        yield started


def test_without_the_switch_the_plugin_does_nothing(stock):
    assert "decoding-layers:" not in stock["log"]
    assert stock["plain"] == " 3, "


def test_with_the_switch_one_line_says_so_and_the_answers_are_the_same(stock, server):
    client, log = server
    texts, logprobs = answers(client)
    assert len(logprobs) == 4 + 3 * 2
    assert (texts, pytest.approx(logprobs, abs=1e-4)) == stock["answers"]
    (line,) = [line for line in log.read_text().splitlines() if "decoding-layers:" in line]
    assert "took over sampling" in line


def test_vllm_xargs_reach_our_samplers(stock, server):
    client, _ = server
    for xargs in {"no_repeat_ngram_size": 2}, {"dry_multiplier": 50, "dry_breakers": "[[7, 8]]"}:
        assert complete(client, xargs=xargs).choices[0].text != stock["plain"]


def test_a_bad_value_gets_a_400_and_the_server_goes_on(stock, server):
    client, _ = server
    with pytest.raises(openai.BadRequestError, match="typical_p"):
        complete(client, xargs={"typical_p": 7})
    assert complete(client, xargs={"not_ours": 7}).choices[0].text == stock["plain"]
