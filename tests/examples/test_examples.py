"""The examples run, and the in-flight engine writes what transformers writes."""

import importlib
import re
import runpy

import pytest
import torch

from decoding import FinishReason, SamplingParams
from decoding.stop_strings import StopStrings
from tests.support.examples import EXAMPLES, MODEL


@pytest.fixture
def inflight(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("inflight_batching")


def serve(inflight, model, tokenizer, prompts, params, slots, **options):
    """Run the engine; return its requests, and their numbers in the order of their tokens."""
    requests = [
        inflight.Request(number, prompt, each, StopStrings(tokenizer, prompt=prompt))
        for number, (prompt, each) in enumerate(zip(prompts, params, strict=True))
    ]
    engine = inflight.Engine(model, len(tokenizer), slots, **options)
    return requests, [request.number for request, _ in engine.serve(requests)]


def test_quickstart_runs_each_request_to_its_own_length(capsys):
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    lines = re.findall(r"slot (\d): \[(.*)\] \(LENGTH\)", capsys.readouterr().out)
    assert [(slot, len(ids.split(","))) for slot, ids in lines] == [("7", 5), ("3", 8)]


@pytest.mark.model
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_greedy_text_equals_that_of_transformers(inflight, where):
    model, tokenizer = inflight.load_model(MODEL, where, "float32")
    prompts = [inflight.encode(tokenizer, text) for text in inflight.PROMPTS]
    lengths = [5, 16, 9, 1, 12, 7, 14, 6]
    ends = inflight.end_ids(model, tokenizer)
    params = [SamplingParams(temperature=0, max_tokens=n, end_ids=ends) for n in lengths]

    requests, order = serve(inflight, model, tokenizer, prompts, params, slots=3)

    for request, prompt, length in zip(requests, prompts, lengths, strict=True):
        ids = torch.tensor([prompt], device=where)
        expected = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=length
        )[0, len(prompt) :]
        assert request.stream.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert request.generated == len(expected)
        assert request.finish in (FinishReason.LENGTH, FinishReason.END_ID)
    assert 1 in order[order.index(4) :], "request 4 should have joined while request 1 ran"


@pytest.mark.model
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_preempted_requests_write_the_same_text(inflight, where):
    model, tokenizer = inflight.load_model(MODEL, where, "float32")
    prompts = [inflight.encode(tokenizer, text) for text in inflight.PROMPTS[:4]]
    params = [SamplingParams(top_k=20, frequency_penalty=1, max_tokens=n) for n in (9, 12, 10, 5)]

    def run(**options):
        torch.manual_seed(0)  # the requests have no seeds of their own
        return serve(inflight, model, tokenizer, prompts, params, slots=3, **options)[0]

    roomy, tight = run(), run(room=sum(map(len, prompts[:3])) + 9)
    assert not any(request.state for request in roomy)
    assert any(request.state and request.state.output for request in tight)
    assert [request.stream.text for request in tight] == [request.stream.text for request in roomy]
    assert [request.generated for request in tight] == [9, 12, 10, 5]


@pytest.mark.model
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_command_line_streams_every_request_and_reports_speed(inflight, where, capsys):
    inflight.main(["--model", MODEL, "--device", where, "--max-tokens", "4", "--stop", "e"])
    out = capsys.readouterr().out
    ends = re.findall(r"#(\d) leaves after [1-4] tokens: (\w+)", out)
    assert sorted(int(number) for number, _ in ends) == list(range(len(inflight.PROMPTS)))
    assert {"STOP_WORD"} <= {reason for _, reason in ends} <= {"STOP_WORD", "LENGTH", "END_ID"}
    streamed = re.findall(r"^#\d   (.*)$", out, re.MULTILINE)
    assert streamed and not any("e" in line for line in streamed)
    assert re.search(r"\d+ tokens/s; the sampler took [\d.]+%", out)


def test_a_folder_without_a_model_is_named(inflight, tmp_path):
    with pytest.raises(SystemExit, match=re.escape(f"Cannot load the model {str(tmp_path)!r}")):
        inflight.main(["--model", str(tmp_path)])
