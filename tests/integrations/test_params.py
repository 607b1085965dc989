"""`SamplingParams` refuses what is out of range, and clamps nothing."""

import math
import pickle

import pydantic
import pytest
import torch

from decoding import SamplingParams

REFUSED = {
    "temperature": [-0.1, math.nan, math.inf, "hot"],
    "repetition_penalty": [0, -1, math.nan, math.inf],
    "presence_penalty": [math.nan, -math.inf, 1e39],
    "frequency_penalty": [math.nan, math.inf],
    "top_k": [-2, 1.5],
    "top_p": [-0.1, 1.1, math.nan],
    "top_p_mode": ["clip"],
    "top_p_decay": [0, 1.1, math.nan],
    "top_p_min": [0, 1.1],
    "top_p_reset_id": [-1],
    "min_p": [-0.1, 1.1, math.nan],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "min_tokens": [-1],
    "max_tokens": [-1, 2**31],
    "end_ids": [[-1], [1.5]],
    "logit_bias": [{-1: 1.0}, {1: math.nan}, {1: math.inf}],
    "embedding_bias": [[math.nan], [math.inf]],
    "logprobs": [-1],
    "logprobs_mode": ["final"],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in REFUSED.items() for value in values]
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name) as built:
        SamplingParams(**{name: value})
    with pytest.raises(ValueError, match=name) as copied:
        SamplingParams().model_copy(update={name: value})
    assert str(copied.value) == str(built.value)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [0, 1e-300]),
        ("top_k", [-1, 2**40]),
        ("top_p", [0, 1]),
        ("min_p", [0, 1]),
        ("seed", [-(2**63), 2**64 - 1]),
        ("presence_penalty", [-1e9, 1e9]),
    ],
)
def test_the_ends_of_a_range_are_kept_as_given(name, values):
    assert [getattr(SamplingParams(**{name: value}), name) for value in values] == values


def test_an_unknown_field_is_refused_with_a_suggestion():
    with pytest.raises(ValueError, match=r"'temprature'.*'temperature'"):
        SamplingParams(temprature=0.5)


class Mine(SamplingParams):
    even: int = 0

    @pydantic.field_validator("even", "top_k")
    @classmethod
    def _is_even(cls, value):
        if value % 2:
            raise ValueError("must be even")
        return value


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("kind", [SamplingParams, Mine])
def test_a_copy_is_what_the_constructor_gives(kind, deep):
    first = kind(top_k=4, thinking_start=[1])
    update = {"thinking_budget": 3.0, "thinking_end": torch.tensor([2]), "logit_bias": {"5": 1}}
    copy, built = (
        first.model_copy(update=update, deep=deep),
        kind(top_k=4, thinking_start=1, **update),
    )
    assert (type(copy), repr(copy), copy.model_fields_set) == (
        kind,
        repr(built),
        built.model_fields_set,
    )
    assert copy == built == pickle.loads(pickle.dumps(copy))
    assert first == kind(top_k=4, thinking_start=[1])
    assert first.model_fields_set == {"top_k", "thinking_start"}


@pytest.mark.parametrize(
    ("params", "update", "cause"),
    [
        (SamplingParams(), {"temprature": 0.5}, "did you mean 'temperature'"),
        (SamplingParams(), {"thinking_budget": 5}, "thinking_start"),
        (SamplingParams(), {"allowed_ids": []}, "allowed_ids"),
        (SamplingParams(beam_width=3, n_best=3), {"beam_width": 2}, "n_best=3"),
        (Mine(), {"evan": 2}, "did you mean 'even'"),
        (Mine(), {"even": 1}, "must be even"),
        (Mine(), {"top_k": 1}, "must be even"),
    ],
)
def test_a_copy_is_refused_where_the_constructor_would_be(params, update, cause):
    with pytest.raises(ValueError, match=cause):
        params.model_copy(update=update)


def test_params_cannot_be_changed():
    with pytest.raises(ValueError, match="frozen"):
        SamplingParams().top_k = 5


def test_end_ids_may_be_given_as_a_model_config_has_them():
    given = [None, 2, [2, 3], torch.tensor([2, 3])]
    assert [SamplingParams(end_ids=ids).end_ids for ids in given] == [(), (2,), (2, 3), (2, 3)]


def test_params_survive_json_and_pickle():
    params = SamplingParams(logit_bias={3: -math.inf, 4: 0.1}, seed=2**64 - 1, end_ids=[1])
    assert SamplingParams.model_validate_json(params.model_dump_json()) == params
    assert pickle.loads(pickle.dumps(params)) == params


def test_split_is_repeatable_and_changes_only_the_seed():
    params = SamplingParams(seed=5, top_k=7)
    streams = params.split(100)
    assert streams[0] is params
    assert streams[:3] == params.split(3)
    assert {stream.top_k for stream in streams} == {7}
    assert params.split(0) == []


def test_no_two_nodes_of_a_tree_share_a_stream_if_each_split_drops_its_first():
    level = tree = [SamplingParams(seed=0)]
    for _ in range(5):
        level = [child for node in level for child in node.split(4)[1:]]
        tree = tree + level
    assert len({node.seed for node in tree}) == len(tree) == 364


def test_splits_of_neighbouring_seeds_share_no_stream():
    seeds = {stream.seed for seed in range(20) for stream in SamplingParams(seed=seed).split(20)}
    assert len(seeds) == 400
