"""Models with placeholders, several codebooks, windows or parts, through both ways in."""

import pytest
import torch

from decoding import SamplingParams, hf
from tests.support import hf_models as models
from tests.support.hf import installed, said, steps

GREEDY = SamplingParams(temperature=0)


def through_custom_generate(model, **arguments):
    return model.generate(custom_generate=hf.generate, **arguments)


def through_install(model, **arguments):
    with installed(model):
        return model.generate(**arguments)


both_ways = pytest.mark.parametrize("ours", [through_custom_generate, through_install])


@both_ways
@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize(
    ("prompt", "rule", "allowed"),
    [
        ([4, 15, 6, 7, 4, 6], {"no_repeat_ngram_size": 3}, True),
        ([4, 6, 7, 4, 15, 6], {"no_repeat_ngram_size": 3}, True),
        ([15, 7, 5, 15], {"no_repeat_ngram_size": 2}, False),  # one placeholder matches another
        ([5, 4, 15], {"bad_words_ids": [[4, 7]]}, True),
        ([15, 5, 4], {"bad_words_ids": [[4, 7]]}, False),
        ([15, 5, 4], {"repetition_penalty": 1.1}, True),
    ],
)
def test_an_image_placeholder_stays_between_its_neighbours(ours, num_beams, prompt, rule, allowed):
    model, call = models.mllama()
    call = call | rule | {"input_ids": torch.tensor([prompt]), "num_beams": num_beams}
    call["sequence_bias"] = {(7,): 40.0}
    # The penalty leaves this winner alone, and in 5.17 stock's fails on a placeholder.
    expected = model.generate(**call | {"repetition_penalty": 1.0})
    assert (expected[0, -1] == 7) == allowed
    assert ours(model, **call).tolist() == expected.tolist()


@both_ways
@pytest.mark.parametrize(
    "rule",
    [{"no_repeat_ngram_size": 2}, {"bad_words": [[4, 7]]}, {"dry_multiplier": 99}],
    ids="+".join,
)
def test_the_rules_of_params_do_not_reach_across_a_placeholder(ours, rule):
    model, call = models.mllama()
    params = SamplingParams(temperature=0, logit_bias={7: 40}, **rule)
    ids = torch.tensor([[3, 4, 7, 3, 4, 15], [15, 3, 4, 7, 3, 4]])
    apart, adjacent = ours(model, input_ids=ids, params=params, **call)[:, -1].tolist()
    assert apart == 7 != adjacent


@both_ways
def test_a_model_with_several_codebooks_gives_the_frames_that_were_asked_for(ours):
    model, call = models.csm()
    call = call | {"do_sample": False, "depth_decoder_do_sample": False}
    for frames in (7, 3):  # the second call finds a larger decoder
        expected = model.generate(max_new_tokens=frames, **call)
        with steps() as taken:
            assert ours(model, max_new_tokens=frames, **call).tolist() == expected.tolist()
        assert expected.shape == (1, frames, 3)
        assert len(taken) >= frames


def test_a_seed_decides_every_codebook_of_an_installed_model_or_else_warns():
    model, call = models.csm()
    call = call | {"do_sample": True, "depth_decoder_do_sample": True, "max_new_tokens": 3}
    first, again, other = (through_install(model, seed=s, **call).tolist() for s in (1, 1, 2))
    assert first == again != other
    with pytest.warns(UserWarning, match="seed cannot reach the depth decoder"):
        through_custom_generate(model, seed=1, **call)


def windows(output, clip):
    return [segment["tokens"].tolist() for segment in output["segments"][clip]]


@both_ways
@pytest.mark.parametrize("num_beams", [1, 2])
def test_whisper_transcribes_long_clips_as_stock_does(ours, num_beams):
    model, call = models.whisper()
    call = call | {"num_beams": num_beams}
    with steps() as taken:
        assert ours(model, **call).tolist() == model.generate(**call).tolist()
    assert taken


@both_ways
def test_each_clip_keeps_its_params_when_shorter_ones_end(ours):
    model, call = models.whisper()
    params = [SamplingParams(logit_bias={token: 50}) for token in (5, 6, 7)]
    output = ours(model, params=params, return_segments=True, **call)
    heard = [[window[1:] for window in windows(output, clip)] for clip in range(3)]
    assert heard == [[[5] * 4], [[6] * 4] * 4, [[7] * 4] * 2]


def test_a_short_clips_result_has_the_reports_of_its_params():
    model, call = models.whisper()
    short = {x: call[x][:1, ..., : models.WINDOW] for x in ("input_features", "attention_mask")}
    call = call | short | {"return_timestamps": False, "return_dict_in_generate": True}
    with installed(model):
        output = model.generate(params=SamplingParams(logprobs=0), **call)
    assert output.log_probs.shape == (1, 5) and (output.log_probs < 0).all()


@both_ways
def test_each_clip_has_its_own_stream_which_no_window_or_retry_repeats(ours, monkeypatch):
    model, call = models.whisper()
    call = call | {"temperature": (3.0, 3.0), "return_segments": True}
    last = {x: call[x][2:, ..., : 2 * models.WINDOW] for x in ("input_features", "attention_mask")}
    plain = ours(model, seed=[1, 2, 3], **call)
    every = [tuple(window) for clip in range(3) for window in windows(plain, clip)]
    assert len(set(every)) == len(every) == 7
    assert windows(ours(model, seed=[3], **call | last), 0) == windows(plain, 2)

    def retry_the_last_row(sequence, outputs, row, *rest):
        return row == len(outputs) - 1, False

    monkeypatch.setattr(model, "_need_fallback", retry_the_last_row)
    retried = ours(model, seed=[1, 2, 3], **call)
    assert windows(retried, 0) == windows(plain, 0)
    assert windows(ours(model, seed=[3], **call | last), 0) == windows(retried, 2)
    assert not set(map(tuple, windows(retried, 2))) & set(every)


@pytest.mark.parametrize("build", [models.dia, models.musicgen, models.blip])
def test_install_serves_models_that_custom_generate_does_not_reach(build, caplog):
    model, call = build()
    expected = model.generate(do_sample=False, **call).tolist()
    with installed(model), steps() as taken:
        assert model.generate(do_sample=False, **call).tolist() == expected
        assert taken
        assert model.generate(params=GREEDY, **call).tolist() == expected
        call = call | {"do_sample": True, "temperature": 2.0}
        first, second = (model.generate(seed=seed, **call).tolist() for seed in ([1, 2], [1, 3]))
        with pytest.raises(ValueError, match="seed has 4 entries for 2 prompts"):
            model.generate(seed=[1, 2, 3, 4], **call)
    assert first[0][:2] == second[0][:2]
    assert first[1] != second[1]
    assert said(caplog) == []
