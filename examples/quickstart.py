"""Two requests with their own parameters share a batch. Random logits stand in for a model."""

import torch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams

decoder = DynamicDecodeLayer(max_batch_size=8, vocab_size=32000)  # on the GPU, if there is one
creative = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, seed=1, max_tokens=8)
greedy = SamplingParams(temperature=0, repetition_penalty=1.2, max_tokens=5)
slots = [3, 7]
decoder.setup(slots, [creative, greedy], prompts=[[11, 12], [13]])  # once per request

torch.manual_seed(0)
while slots:
    logits = torch.randn(len(slots), 32000, device=decoder.device)  # row i belongs to slots[i]
    reasons = decoder.forward(logits, slots).finish_reasons.tolist()  # once per step
    for slot, reason in list(zip(slots, reasons, strict=True)):
        if reason != FinishReason.NONE:
            print(f"slot {slot}: {decoder.output_ids(slot)} ({FinishReason(reason).name})")
            slots.remove(slot)
