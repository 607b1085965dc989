"""Sample from an output layer that is split by vocabulary, without gathering its logits.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

With a GPU for each process this uses NCCL, and otherwise gloo on the CPU. A random embedding and
output layer stand in for a model. Rank 0 also decodes alone from whole logits, to compare.
"""

import argparse
import os

import torch
import torch.distributed as dist

from decoding import DynamicDecodeLayer, SamplingParams

VOCAB, HIDDEN, STEPS = 32003, 64, 8
REQUESTS = [
    SamplingParams(temperature=0, repetition_penalty=1.2),
    SamplingParams(temperature=0.8, top_k=50, logprobs=5, seed=1),
    SamplingParams(top_p=0.9, frequency_penalty=0.5, seed=2),
    SamplingParams(min_p=0.05, top_k=2000, top_p=0.95, seed=3),
]


def generate(
    decoder: DynamicDecodeLayer, embedding: torch.Tensor, heads: list[torch.Tensor]
) -> list[list[int]]:
    """`heads` are the parts of the output layer that this process computes."""
    slots = list(range(len(REQUESTS)))
    decoder.setup(slots, REQUESTS, prompts=[[slot] for slot in slots])
    tokens = torch.tensor(slots, device=decoder.device)
    for _ in range(STEPS):
        logits = torch.cat([embedding[tokens] @ head.T for head in heads], 1)
        tokens = decoder.forward(logits, slots).token_ids  # the same on every rank
    return [decoder.output_ids(slot) for slot in slots]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"])
    kind = parser.parse_args().device
    if "LOCAL_RANK" not in os.environ:
        parser.error(
            "start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 ..."
        )
    enough_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if kind == "cuda" and not enough_gpus:
        parser.error("--device cuda needs a GPU for each process")
    device = torch.device("cpu")
    if enough_gpus and kind != "cpu":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    padded = VOCAB + -VOCAB % (64 * ranks)
    torch.manual_seed(0)
    embedding = torch.randn(padded, HIDDEN).to(device)
    heads = list((torch.randn(padded, HIDDEN) / 2).to(device).chunk(ranks))
    sizes = {"max_batch_size": len(REQUESTS), "vocab_size": VOCAB, "vocab_size_padded": padded}
    decoder = DynamicDecodeLayer(**sizes, device=device, process_group=dist.group.WORLD)
    outputs = generate(decoder, embedding, [heads[rank]])
    dist.destroy_process_group()

    if rank == 0:
        print(f"{ranks} ranks on {device.type}, {padded // ranks} of {padded} columns each")
        expected = generate(DynamicDecodeLayer(**sizes, device=device), embedding, heads)
        for output, alone in zip(outputs, expected, strict=True):
            print(output, "as in one process" if output == alone else f"but alone: {alone}")


if __name__ == "__main__":
    main()
