"""`python -m decoding --check` covers every parameter, passes, and finds what is planted."""

import re
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams, __main__
from decoding.check import inputs, judges, runs
from decoding.check.inputs import Sizes
from decoding.check.runs import Subject
from tests.emulator import Emulator
from tests.support.backends import on
from tests.support.rows import SMALL
from tests.support.self_check import check_on

SIZES = Sizes(SMALL, torch.float32, draws=256, timed_rows=())
CPU = Subject("torch", torch.device("cpu"), SIZES._replace(draws=16 * 2048))


def without(settings, field):
    return {name: value for name, value in settings.items() if name != field}


@pytest.mark.parametrize("field", SamplingParams.model_fields)
def test_the_check_would_see_a_field_that_is_ignored(field):
    chosen = {row: each for row, each in enumerate(inputs.requests(SMALL)) if field in each}
    if chosen:
        full = runs.steps(CPU, chosen, probs=True)
        fewer = {row: without(each, field) for row, each in chosen.items()}

        def run():
            return runs.steps(CPU, fewer, probs=True)
    else:
        assert field in inputs.BEAM_SEARCH, f"give {field} a request in decoding/check/inputs.py"
        full = runs.beams(CPU)

        def run():
            return runs.beams(CPU, without(inputs.BEAM_SEARCH, field))

    with pytest.raises((judges.Difference, ValueError)):  # some fields need each other
        judges.as_on_the_cpu(run(), full)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_passes_and_times_each_back_end(device, monkeypatch, capsys):
    monkeypatch.setattr(__main__, "Sizes", lambda: SIZES._replace(draws=4096, timed_rows=(2,)))
    assert __main__.main(["--check", "--device", device]) == 0
    printed, backends = capsys.readouterr().out, 1 + (device == "cuda")
    assert len(re.findall("chi-square +ok", printed)) == backends
    assert ("graph replay" in printed) == (device == "cuda")
    assert re.search(rf"plain sort\ntop-p \.9 +2( +[\d,]+){{{backends + 1}}}\n", printed)
    assert "report" not in printed


def test_an_error_gives_the_status_1_and_the_other_checks_still_run(monkeypatch, capsys):
    monkeypatch.setattr(__main__, "Sizes", lambda: SIZES._replace(draws=4096))
    monkeypatch.setattr(DynamicDecodeLayer, "verify", mock.Mock(side_effect=OSError("lost")))
    assert __main__.main(["--check", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"drafts +FAILED +with OSError: lost\n.*beam search +ok", printed)
    assert "Please report" in printed


@on("emulated")
def test_the_kernels_pass(backend, capsys):
    assert check_on(Emulator(), SIZES)
    assert capsys.readouterr().out.count("as on the CPU") == 5


@on("emulated")
def test_a_fault_in_a_kernel_is_found(backend, capsys):
    """The step draws from a right distribution, but with a wrong constant in its generator."""

    class Faulty(Emulator):
        def launcher(self, program, kernel):
            if kernel == "step":
                program = program._replace(source=program.source.replace("0x9E3779B9u", "9u"))
            return super().launcher(program, kernel)

    with mock.patch.dict("decoding.check._RUNS", clear=True):
        assert not check_on(Faulty(), SIZES)
    assert re.search(r"features +FAILED +step 0 of .*token_ids has", capsys.readouterr().out)


def test_a_distribution_that_is_slightly_off_is_found():
    right = runs.steps(CPU, probs=True)
    requests = dict(enumerate(inputs.requests(SMALL)))
    wrong = runs.steps(CPU, requests | {4: requests[4] | {"top_k": 301}}, probs=True)
    assert judges.features(CPU, right, right).endswith("as on the CPU")
    wrong = [step | {"probs": other["probs"]} for step, other in zip(right, wrong, strict=True)]
    with pytest.raises(judges.Difference, match=r"'top_k': 300.*has p ="):
        judges.features(CPU, wrong, right)


def test_only_a_few_draws_of_rare_neighbours_pass_for_rounding():
    def steps(tokens):
        probs = torch.tensor([0.5, 1e-7, 1e-7, 0.5]).expand(16, -1)
        return [{"token_ids": torch.tensor(tokens + [1] * (16 - len(tokens))), "probs": probs}]

    assert judges.features(CPU, steps([2, 2]), steps([])).endswith("2 parted within rounding")
    for tokens in ([2, 2, 2], [3], [0], [-1], [4]):
        with pytest.raises(judges.Difference, match="token_ids"):
            judges.features(CPU, steps(tokens), steps([]))


@pytest.mark.parametrize(
    ("change", "judge", "words"),
    [
        (lambda z: z * 1.2, lambda first: judges.draws(CPU), "chi-square"),
        (lambda z: z + 1e-3 * len(z) * z, lambda first: judges.repeatability(CPU, first), "has"),
    ],
    ids=["too cold", "depends on the batch"],
)
def test_faults_that_the_cpu_shares_are_found(change, judge, words, monkeypatch):
    forward = DynamicDecodeLayer.forward
    monkeypatch.setattr(
        DynamicDecodeLayer, "forward", lambda d, z, *args, **kw: forward(d, change(z), *args, **kw)
    )
    with pytest.raises(judges.Difference, match=words):
        judge(runs.steps(CPU, probs=True))
