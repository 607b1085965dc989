"""vLLM's CPU worker, with methods through which the tests look inside it."""

import collections
from unittest import mock

import torch
from vllm.v1.worker.cpu_worker import CPUWorker  # before the others: it patches them for a CPU

# isort: split
from vllm.v1.worker.gpu import model_runner, warmup
from vllm.v1.worker.gpu.sample.sampler import Sampler

from tests.engines.vllm import cpu_ops

cpu_ops.install()


class Worker(CPUWorker):
    def watch(self):
        """Record what the plugin's decoder does, if the plugin has taken over."""
        runner = self.model_runner
        self.samplers = {"ours": (runner.sampler, runner.rejection_sampler)}
        self.seen = collections.defaultdict(list)
        if not hasattr(runner.sampler, "decoder"):
            return
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

        stock, speculation = runner.sampler.stock, self.vllm_config.speculative_config
        rejection = speculation and RejectionSampler(stock, speculation, self.device)
        self.samplers["stock"] = stock, rejection
        decoder = runner.sampler.decoder
        setup, forward, verify = decoder.setup, decoder.forward, decoder.verify

        def watched_setup(slots, params, prompts, outputs, **kwargs):
            self.seen["resumed"] += [len(output) for output in outputs or () if len(output)]
            setup(slots, params, prompts, outputs, **kwargs)

        def watched_forward(logits, slots):
            self.step = forward(logits, slots, return_probs=True)
            self.seen["skipped"] += slots[slots < 0].tolist()
            self.seen["drawn"] += self.step.token_ids[self.step.num_tokens > 0].tolist()
            return self.step

        def watched_verify(logits, slots, *args, **kwargs):
            step = verify(logits, slots, *args, **kwargs)
            self.seen["skipped"] += slots[slots < 0].tolist()
            self.seen["drawn"] += step.token_ids[step.token_ids >= 0].tolist()
            drafts = (kwargs["cu_num_logits"].diff() - 1).tolist()
            accepted = (step.num_tokens - 1).tolist()
            self.seen["verified"] += [p for p in zip(drafts, accepted, strict=True) if p[0]]
            return step

        decoder.setup = watched_setup
        decoder.forward, decoder.verify = watched_forward, watched_verify

    def warm_up_as_on_a_gpu(self):
        """The made-up requests with which only a GPU's worker starts."""
        runner = self.model_runner
        hidden = torch.ones(runner.max_num_reqs, self.model_config.get_hidden_size())
        with mock.patch.object(model_runner, "current_platform") as platform:
            platform.is_cpu.return_value = False
            runner._dummy_sampler_run(hidden.to(self.model_config.dtype))
        warmup.warmup_kernels(runner, self.execute_model, self.sample_tokens)

    def take_seen(self):
        seen = dict(self.seen)
        self.seen.clear()
        return seen

    def use_sampler(self, name):
        runner, (ours, _) = self.model_runner, self.samplers["ours"]
        if name == "stock":  # this leaves parameters in any slot of vLLM's processors
            ours.stock_edits.update(range(runner.max_num_reqs))
        if name == "compared":
            runner.sampler = Compared(self, ours)
        else:
            runner.sampler, runner.rejection_sampler = self.samplers[name]

    def spoil_first_row(self, on):
        """Make the model give NaN for the first request of each batch."""
        state = self.model_runner.model_state

        def compute(hidden_states):
            logits = type(state).compute_sample_logits(state, hidden_states)
            if on:
                logits[0] = torch.nan
            return logits

        state.compute_sample_logits = compute

    def spoil_drafts(self, on):
        """Make the drafter propose only a token that the model never gives."""
        speculator = self.model_runner.speculator

        def propose(*args, **kwargs):
            drafts = type(speculator).propose(speculator, *args, **kwargs)
            return torch.full_like(drafts, 5) if on else drafts

        speculator.propose = propose

    def scramble_torch_seed(self):
        torch.manual_seed(self.rank)


class Compared:
    """Our sampler, beside a stock one that works out each step's distribution for itself."""

    def __init__(self, worker, ours):
        self.worker, self.ours = worker, ours
        states = ours.req_states
        sizes = states.max_num_reqs, states.vocab_size
        self.reference = Sampler(worker.vllm_config, *sizes, states.device, states)
        # The model runner counts each token in this one table.
        self.reference.penalties_state.output_bin_counts = ours.penalties_state.output_bin_counts

    def __getattr__(self, name):
        return getattr(self.ours, name)

    def add_request(self, slot, params):
        self.ours.add_request(slot, params)
        self.reference.add_request(slot, params)

    def apply_staged_writes(self):
        self.ours.apply_staged_writes()
        self.reference.apply_staged_writes()

    def __call__(self, logits, batch):
        output = self.ours(logits, batch)
        expected = self.reference.apply_sampling_params(
            logits,
            batch.expanded_idx_mapping,
            batch.idx_mapping,
            batch.idx_mapping_np,
            batch.positions[batch.logits_indices],
            batch.input_ids[batch.logits_indices],
            batch.expanded_local_pos,
            batch.seq_lens_cpu_upper_bound.numpy(),
        )
        difference = self.worker.step.probs - expected.double().softmax(-1)
        distances = difference.abs().sum(-1) / 2
        self.worker.seen["distances"] += distances[output.num_sampled > 0].tolist()
        return output
