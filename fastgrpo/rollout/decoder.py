"""Decodes a few tokens for each running row. All its state is on the device, in tensors of fixed shapes.

So decoding never waits for the host, and a CUDA graph can capture it. The host reads the tokens only afterwards, and
drops those that a row wrote after its end.
"""

from collections.abc import Sequence
from functools import partial

import torch

from fastgrpo.modeling import forward
from fastgrpo.modeling.decoding import Logits
from fastgrpo.rollout.cache import KVCache
from fastgrpo.rollout.graphs import Capture, Work
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.sampler import sample, seen_mask
from fastgrpo.rollout.scheduler import TOKENS_PER_STEP, RunningRow


def captured_size(rows: int, slots: int) -> int:
    """A graph is captured for each power of two of rows, and for the full batch."""
    return min(1 << (rows - 1).bit_length(), slots)


class Decoder:
    def __init__(
        self, logits: Logits, cache: KVCache, params: SamplingParams, vocabulary: int, capture: Capture | None
    ) -> None:
        self.cache, self._logits, self._params, self._capture = cache, logits, params, capture
        self._graphs: dict[int, Work] = {}  # by batch size
        zeros, slots = partial(torch.zeros, device=cache.tensors[0].device), cache.layout.slots
        self._rows = zeros(5, slots, dtype=torch.long)  # what `decode_attention` takes, and the latest tokens
        self._decoded = zeros(1, dtype=torch.long)  # tokens so far in this run
        self._uniforms = zeros(TOKENS_PER_STEP, slots, dtype=torch.float64)
        self._tokens = zeros(TOKENS_PER_STEP, slots, dtype=torch.long)
        self._logprobs = zeros(TOKENS_PER_STEP, slots, dtype=torch.float32)
        self._seen = zeros(slots, vocabulary, dtype=torch.bool) if params.repetition_penalty != 1 else None

    def run(self, running: Sequence[RunningRow]) -> list[list[tuple[int, float]]]:
        """A few more tokens for each row, with their log-probs. No row goes past its limit."""
        count = min(TOKENS_PER_STEP, *(each.row.remaining for each in running))
        self._copy_to_device(running, count)
        layout, longest = self.cache.layout, max(each.row.length for each in running)
        for done in range(count):
            if self._capture is None:
                self.decode_token(len(running), longest + done)
            elif (size := captured_size(len(running), layout.slots)) in self._graphs:
                self._graphs[size]()
            else:
                work = partial(self.decode_token, size, layout.prompt_length + layout.slot_length)
                self._graphs[size] = self._capture(work)
        tokens, logprobs = (x[:count, : len(running)].T.tolist() for x in (self._tokens, self._logprobs))
        return [list(zip(*row, strict=True)) for row in zip(tokens, logprobs, strict=True)]

    def _copy_to_device(self, running: Sequence[RunningRow], count: int) -> None:
        layout, size = self.cache.layout, len(running)
        rows = [[prompt, len(row.prefix), slot, row.length - 1, row.token_ids[-1]] for row, prompt, slot in running]
        rows += [[0, 0, layout.slot_starts.stop, 0, 0]] * (layout.slots - size)
        self._rows.copy_(torch.tensor(rows).T)
        uniforms = [each.row.uniforms(count) for each in running]
        self._uniforms[:count, :size].copy_(torch.tensor(uniforms, dtype=torch.float64).T)
        self._decoded.zero_()
        if self._seen is not None:
            self._seen[:size] = seen_mask([each.row.seen for each in running], self._seen.shape[1], self._seen.device)

    def decode_token(self, size: int, longest: int) -> None:
        """One more token for each of the first `size` rows."""
        rows, seen = self._rows[:, :size], None if self._seen is None else self._seen[:size]
        inputs = forward.ModelInput(rows[4, :, None], rows[3, :, None], self.cache.decoding(rows[:4], longest))
        uniforms = self._uniforms.index_select(0, self._decoded)[0, :size]
        tokens, logprobs = sample(self._logits(inputs), self._params, uniforms, seen)

        self._tokens[:, :size].index_copy_(0, self._decoded, tokens[None])
        self._logprobs[:, :size].index_copy_(0, self._decoded, logprobs[None])
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        rows[4].copy_(tokens)
        rows[3].add_(1)
        self._decoded.add_(1)
