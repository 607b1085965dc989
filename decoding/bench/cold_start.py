"""A process of the benchmark: prints the seconds from building a decoder to its first token."""

import sys
import time

import torch

import decoding


def main(device: str, batch: str, vocab: str, dtype: str) -> None:
    logits = torch.randn(int(batch), int(vocab), dtype=getattr(torch, dtype), device=device)
    logits[0, 0].item()  # the device is up
    slots = list(range(len(logits)))
    print("ready", flush=True)
    sys.stdin.readline()

    start = time.perf_counter()
    decoder = decoding.DynamicDecodeLayer(len(slots), int(vocab), device=logits.device)
    decoder.setup(slots, decoding.SamplingParams(temperature=0.7, top_k=20, top_p=0.8))
    decoder.forward(logits, slots).token_ids.tolist()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
