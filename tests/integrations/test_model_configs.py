"""The generation configs of translation, summary and speech models give `generate`'s tokens."""

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

VOCAB = 40
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
# The keys of each family's published file, with the ids and lengths of a tiny model.
CONFIGS = {
    "bart": {
        "early_stopping": True,
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 2,
        "length_penalty": 2.0,
        "max_length": 12,
        "min_length": 6,
        "no_repeat_ngram_size": 3,
        "num_beams": 4,
    },
    "marian": {
        "bad_words_ids": [[1], [7], [9], [11]],
        "forced_eos_token_id": 2,
        "max_length": 9,
        "num_beams": 4,
        "renormalize_logits": True,
    },
    "nllb": {"max_length": 8, "forced_bos_token_id": 33},
    "whisper": {
        "alignment_heads": [[0, 0]],
        "begin_suppress_tokens": [*range(3, 30), 2],
        "forced_decoder_ids": [[1, None], [2, 35]],
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": 34},
        "max_initial_timestamp_index": 50,
        "max_length": 9,
        "no_timestamps_token_id": 37,
        "return_timestamps": False,
        "suppress_tokens": [1, 30, 31],
        "task_to_id": {"transcribe": 35},
    },
}


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_config_loads_as_it_is_and_gives_the_tokens_of_generate(name):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")}
    shape = transformers.BartConfig(vocab_size=VOCAB, d_model=16, init_std=0.4, **sizes, **IDS)
    model = transformers.BartForConditionalGeneration(shape).eval()
    config = IDS | CONFIGS[name]
    model.generation_config = transformers.GenerationConfig(**config)
    params = SamplingParams.from_generation_config(config, prompt_length=1)
    defaults = SamplingParams.server_defaults(config, min_length=None)
    assert defaults.forced_eos_token_id == params.forced_eos_token_id

    slots = list(range(params.beam_width))
    decoder = DynamicDecodeLayer(4, VOCAB, device="cpu", max_beam_width=4)
    for source in torch.randint(3, VOCAB, (3, 1, 6)):
        decoder.setup(slots, params, [[2]] * len(slots))
        ids = torch.full((len(slots), 1), 2)
        while True:
            logits = model(source.expand(len(slots), -1), decoder_input_ids=ids).logits[:, -1]
            step = decoder.forward(logits, slots)
            if step.finish_reasons[0]:
                break
            ids = torch.cat((ids[step.parents], step.token_ids[:, None]), 1)
        assert [2, *decoder.output_ids(0)] == model.generate(source)[0].tolist()
