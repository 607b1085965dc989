"""Mistakes in a user's layer are named, and its CUDA file compiles as users save it."""

import functools

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.kernels.jit.compiler import CompileError
from decoding.layers import BaseSamplingLayer, PenaltyLayer, Stage, TopKSamplingLayer
from tests.emulator import emulated
from tests.support.user_layers import LAYERS, cuda_layer, decoder_with, layer, nothing, nvrtc

EDIT = "__device__ float edit(float logit, int token, const Request& request)"


def swallows_arguments(self, *args, **kwargs):
    BaseSamplingLayer.__init__(self, *args)


def reads_state(self, *args, **kwargs):
    BaseSamplingLayer.__init__(self, *args, **kwargs)
    self.counts = self.state.counts


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (layer(setup=nothing), "Mine overrides setup.*define pack and reset"),
        (layer(append=nothing), "Mine overrides append.*define observe"),
        (layer(base=PenaltyLayer), "derives from the built-in PenaltyLayer"),
        (layer(__init__=lambda self, strength: None), r"Mine cannot be built.*\*\*kwargs"),
        (layer(__init__=swallows_arguments), r"Mine has not joined.*\*\*kwargs"),
        (layer(__init__=reads_state), "state does not exist yet in __init__"),
        (layer(base=object), "Mine must derive from BaseSamplingLayer"),
        (layer(stage=Stage.DRAW), "Mine.stage is .*DRAW.*must be Stage.EDIT"),
        (layer(stage="edit"), "Mine.stage is 'edit'"),
        (layer(stage=Stage.EARLY_FILTER, cuda_file="a.cuh"), "without a cuda_file"),
        (layer(fields={"top-k": torch.int32}), "'top-k'; each needs a C identifier"),
        (layer(fields={"default": torch.int32}), "'default'; .* no C.. keyword"),
        (layer(fields={"x": float}), "Mine.x has the dtype <class 'float'>"),
        (layer(fields=["x"]), "Mine.fields must be a dict"),
        (layer(tables={"x": (torch.int32, 4)}), "Mine.tables must be a method"),
        (layer(tables=lambda self: {"x": (torch.int32, 0)}), "'x' must be .dtype, length > 0"),
        (layer(cuda_file="a.cuh"), "also needs `edit` in torch"),
        (layer(cuda_file="a.cuh", edit=nothing), "Mine.cuda_file cannot be read.*a.cuh"),
        (layer(cuda_file=f"{EDIT} {{\n}}", edit=nothing), "path of a file, not CUDA source"),
        (layer(cuda_file="a.cuh", edit=nothing, forward=nothing), "fused step never calls"),
    ],
)
def test_a_faulty_class_is_refused(cls, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        decoder_with(cls)


def test_an_instance_and_a_repeated_class_are_refused():
    with pytest.raises(TypeError, match="classes, not an instance of Mine"):
        decoder_with(layer()(2, 9, device="cpu"))
    with pytest.raises(ValueError, match="two layers are named"):
        decoder_with(layer(), layer())


def test_a_built_in_layer_cannot_be_subclassed_alone_but_the_decoder_can():
    with pytest.raises(TypeError, match="built-in TopKSamplingLayer"):
        layer(base=TopKSamplingLayer)(2, 9, device="cpu")
    decoder = layer(base=DynamicDecodeLayer, release=nothing)(2, 9, device="cpu")
    decoder.setup([0], SamplingParams(temperature=0))
    assert decoder.forward(torch.arange(9.0)[None], [0]).token_ids.tolist() == [8]


def test_a_layer_takes_arguments_of_its_own_through_partial():
    class Favour(BaseSamplingLayer):
        def __init__(self, *args, token, **kwargs):
            self.token = token
            super().__init__(*args, **kwargs)

        def edit(self, logits, slots):
            logits[:, self.token] += 100

    decoder = decoder_with(functools.partial(Favour, token=4))
    decoder.setup([0], SamplingParams())
    assert decoder.forward(torch.zeros(1, 9), [0]).token_ids.tolist() == [4]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n": 2**31}, "Mine.n needs an integer from -2147483648 to 2147483647, not 2147483648"),
        ({"n": 0.5}, "Mine.n needs an integer"),
        ({"x": None}, "Mine.x needs a number"),
        ({"x": 1e39}, "Mine.x needs a number that fits torch.float32"),
        ({"y": 1}, "no field or table 'y'"),
        ([1], "Mine.pack must return a dict or None"),
    ],
)
def test_values_that_do_not_fit_are_refused_and_change_no_slot(values, message):
    fields = {"n": torch.int32, "x": torch.float32}
    decoder = decoder_with(layer(fields=fields, pack=lambda self, p: values if p.top_k else None))
    decoder.setup([0], SamplingParams(), outputs=[[3]])
    with pytest.raises((TypeError, ValueError), match=message):
        decoder.setup([0], SamplingParams(top_k=1))
    assert decoder.output_ids(0) == [3]


@pytest.mark.parametrize("method", ["edit", "forward"])
def test_returning_new_logits_is_an_error(method):
    decoder = decoder_with(layer(**{method: lambda self, logits, slots: logits + 1}))
    decoder.setup([0], SamplingParams())
    with pytest.raises(TypeError, match="returned new logits; change them in place"):
        decoder.forward(torch.zeros(1, 9), [0])


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_nvrtc_compiles_users_functions(capability):
    assert nvrtc(LAYERS, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_compile_error_shows_the_users_file_line_and_text(encoding):
    text = f"// größer {{\r\n{EDIT} {{\r\n  return logit + request.fields.bais;\r\n}} // end"
    cls = cuda_layer(text.encode(encoding), fields={"bias": torch.float32})
    with pytest.raises(CompileError) as caught:
        nvrtc([cls])
    message = str(caught.value)
    assert f"{cls.cuda_file}(3): error" in message
    assert "return logit + request.fields.bais;" in message
    assert message.count(": error") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"\n{EDIT} {{\n  return logit;\n", r"cuh\(2\): error: this { is never closed\n.*edit"),
        (f"{EDIT} {{ return logit; }}\n}}", r"cuh\(2\): error: this } closes nothing"),
        ("// edit()", "must define `__device__ float edit"),
        (f"{EDIT} {{\n  return request.row.vocab;\n}}", r"cuh\(2\): error.*inaccessible"),
        (
            "struct Big { int x[9]; };\n__device__ Big prepare(const Request&) { return {}; }\n"
            "__device__ float edit(float z, int, const Request&, Big) { return z; }",
            "must fit in 32 bytes",
        ),
    ],
)
def test_other_faults_of_the_file_are_named(text, message):
    with pytest.raises(CompileError, match=message):
        nvrtc([cuda_layer(text)])


@pytest.mark.gpu
def test_on_a_gpu_the_constructor_reports_the_compile_error():
    cls = cuda_layer(f"{EDIT} {{\n  return logti;\n}}")
    with pytest.raises(CompileError, match=r"my layer.cuh\(2\): error.*logti"):
        DynamicDecodeLayer(2, 9, device="cuda", layers=[cls])


def test_a_fused_layer_may_have_any_class_name():
    """Also one that the kernels use, a keyword, or none of C++. So may the types in its file."""
    text = "struct Layer {}; struct Fused {};\n"
    text += f"{EDIT} {{ return logit + (token == request.fields.n); }}"
    names = "Plan", "ThresholdLayer", "PenaltyLayer", "Penalty", "class", "Größe 2"
    members = {"fields": {"n": torch.int32}, "pack": lambda self, params: {"n": 4}}
    with emulated():
        decoder = decoder_with(*(cuda_layer(text, name=x, **members) for x in names))
    decoder.setup([0], SamplingParams(temperature=0))
    logits = torch.eye(9)[:1] * (len(names) - 0.5)
    assert decoder.forward(logits, [0]).token_ids.tolist() == [4]
