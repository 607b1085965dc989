"""The decoder is what it says: layers that share its slots, run in order."""

import gc
import inspect
import weakref
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.layers import BeamSearchLayer, PenaltyLayer, SpeculativeLayer, TopPSamplingLayer
from tests.support.backends import alone, on
from tests.support.checked import seeded
from tests.support.rows import SMALL, make_rows
from tests.support.shards import in_threads
from tests.support.user_layers import FatigueLayer, NewLayer, Params, cuda_layer, layer


def forwards_called(decoder, *arguments):
    called = []
    for each in decoder.layers:
        name, forward = type(each).__name__, each.forward
        each.forward = mock.Mock(
            side_effect=lambda *a, n=name, f=forward, **k: (called.append(n), f(*a, **k))
        )
    decoder.forward(*arguments)
    return called


@on("cpu", "emulated_unfused", "gpu_unfused")
@pytest.mark.parametrize(
    ("settings", "masked", "expected"),
    [
        (
            [{"top_p": 0.9}, {"top_k": 5}, {"repetition_penalty": 1.2}],
            False,
            "Penalty TopKSampling TopPSampling",
        ),
        (
            [{"top_k": 5, "top_p": 0.9, "min_p": 0.1, "temperature": 2}],
            True,
            "TokenBitmask Temperature MinP TopKSampling",
        ),
        ([{}], False, "TopPSampling"),
    ],
)
def test_an_unfused_step_calls_the_forward_of_each_layer_in_use(
    backend, settings, masked, expected
):
    decoder, slots = backend.decoder(len(settings), SMALL), list(range(len(settings)))
    decoder.setup(slots, seeded(settings))
    mask = backend.tensor([[-1] * 63], torch.int32) if masked else None
    called = forwards_called(
        decoder, backend.tensor(make_rows("zipf", len(slots), SMALL)), slots, mask
    )
    assert called == [f"{name}Layer" for name in expected.split()]
    assert all(len(decoder.output_ids(slot)) == 1 for slot in slots)


def test_the_signature_shows_the_real_arguments():
    names = list(inspect.signature(DynamicDecodeLayer).parameters)
    assert names[:2] == ["max_batch_size", "vocab_size"]
    assert {"device", "fuse", "layers", "process_group", "gather_in_graphs"} < set(names)


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


def parts_of(owner):
    return [
        weakref.ref(x) for x in (owner, owner._slots.storage.tables, *getattr(owner, "layers", ()))
    ]


@alone
@pytest.mark.parametrize(
    "options", [{}, {"max_beam_width": 16}, {"layers": [FatigueLayer, NewLayer]}], ids=str
)
def test_a_dropped_decoder_is_freed_at_once(backend, without_gc, options):
    decoder, logits = backend.decoder(2, 203, **options), backend.tensor(torch.zeros(2, 203))
    decoder.setup(
        [0, 1], Params(fatigue=1, top_p=0.5, top_p_decay=0.9, presence_penalty=1), [[1], [2]]
    )
    decoder.forward(logits, [0, 1])
    decoder.verify(logits[None], [0], [[3]])
    parts = parts_of(decoder)
    del decoder
    assert [part() for part in parts] == [None] * len(parts)


@alone
def test_so_are_a_shard_and_layers_alone(backend, without_gc):
    def shard(ranks):
        return parts_of(backend.decoder(1, SMALL, process_group=ranks))

    parts = in_threads(backend, 1, shard)[0]
    for cls in (PenaltyLayer, TopPSamplingLayer, SpeculativeLayer, BeamSearchLayer):
        parts += parts_of(backend.layer(cls, 2, 203, max_beam_width=16))
    assert [part() for part in parts] == [None] * len(parts)


@alone
def test_users_have_room_for_many_layers_and_fields(backend):
    """These take the wide set of layers, and a state that a warp moves in two parts."""
    text = (
        "__device__ float edit(float z, int t, const Request& r) { return z + (t == r.fields.n); }"
    )

    def edit(self, logits, slots):
        logits.scatter_add_(1, self.state.n[slots, None], torch.ones_like(logits[:, :1]))

    def pack(self, params):
        return {"n": params.top_k} if params.top_k else None

    idle = [
        layer(f"Idle{i}", fields=dict.fromkeys("abc", torch.int64), pack=lambda *_: None)
        for i in range(15)
    ]
    last = layer("Last", cuda_layer(text), fields={"n": torch.int64}, pack=pack, edit=edit)
    decoder = backend.decoder(2, 9, layers=[*idle, last])
    decoder.setup(
        [0, 1], [SamplingParams(temperature=0, top_k=k, frequency_penalty=0.3) for k in (4, 0)]
    )
    for _ in range(3):
        decoder.forward(backend.tensor(torch.eye(9)[[0, 0]] / 2), [0, 1])
    assert [decoder.output_ids(0), decoder.output_ids(1)] == [[4, 4, 0], [0, 0, 1]]
