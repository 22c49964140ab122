"""The vLLM engine: vLLM in this process, on the training model's own weights.

It gets a copy of each new adapter.
"""

import random
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from fastgrpo.engine.base import Engine
from fastgrpo.engine.rows import Row
from fastgrpo.layers.lora import lora_matrices
from fastgrpo.patches.vllm import text_model
from fastgrpo.patches.vllm.lora import Adapter
from fastgrpo.patches.vllm.server import Server


@dataclass(eq=False)
class VllmEngine(Engine):
    """vLLM schedules the rows, and its prefix cache shares a group's prompt.

    Our own stop rules say where a row ends.
    """

    server: Server
    adapter: Adapter | None = None  # None is the model's own
    _sent: dict[str, Row] = field(default_factory=dict, init=False)  # by vLLM's id
    _seeds: random.Random | None = field(default=None, init=False)  # None while paused
    _is_awake: bool = field(default=False, init=False)  # whether vLLM has its cache
    _has_adapter: bool = field(default=False, init=False)  # whether vLLM's copy is up to date

    def advance(self, rows: list[Row]) -> None:
        params = rows[0].params
        with self.server.stopped_on_error():
            if self._seeds is None:
                self._seeds = _step_seeds(rows[0])
            if not self._has_adapter:
                self._send_adapter()
            self._abort_all_but(set(rows))
            self._send_new_rows(rows)
            outputs = self.server.step(
                params.temperature or 1.0, self._seeds.getrandbits(62), params.suppress_tokens or ()
            )
        for name, tokens, has_ended in outputs:
            if name not in self._sent:
                continue
            row = self._sent[name]
            if has_ended:
                del self._sent[name]
            row.extend(tokens)
            if has_ended and not row.has_ended:  # vLLM had no room for more.
                row.end("length")

    def pause(self) -> None:
        self._seeds = None

    def weights_changed(self) -> None:
        """Abort unfinished requests, which the next step adds again.

        No way of keeping them works in every release of vLLM.
        """
        if self._has_adapter and self.server.is_running:
            with self.server.stopped_on_error():
                self._abort_all_but(set())
                self.server.forget_prompts()
        self._sent = {}
        self._seeds = None
        self._has_adapter = False

    @property
    def held_bytes(self) -> int:
        settings = self.server.settings
        if self._is_awake and self.server.is_running and settings.releases_cache:
            return settings.cache_bytes
        return 0

    def free_memory(self) -> None:
        self.weights_changed()
        if self._is_awake and self.server.is_running:
            with self.server.stopped_on_error():
                self.server.release_cache()
        self._is_awake = False

    def new_seed(self) -> int:
        """It follows `torch.manual_seed`, without drawing from torch's generator."""
        seed = torch.initial_seed()
        self.server.calls[seed] += 1
        return random.Random(f"{seed}/{self.server.calls[seed]}").getrandbits(62)

    def _send_adapter(self) -> None:
        self._is_awake = True
        self._has_adapter = True
        adapter = text_model.renamed(self.model, self.adapter or lora_matrices(self.model))
        self.server.begin(adapter or _zero_adapter(self.model))

    def _send_new_rows(self, rows: list[Row]) -> None:
        sent = set(self._sent.values())
        unsent = [row for row in rows if row not in sent]
        room = (self.max_rows or len(rows)) - len(sent)
        for row in unsent[:room]:
            name = self.server.add(row.all_ids, _keywords(row), row.params.suppress_tokens or ())
            self._sent[name] = row

    def _abort_all_but(self, wanted: set[Row]) -> None:
        names = [name for name, row in self._sent.items() if row not in wanted]
        if names:
            self.server.llm.llm_engine.abort_request(names)
            self._sent = {name: row for name, row in self._sent.items() if row in wanted}


def _step_seeds(oldest: Row) -> random.Random:
    """Gives a seed for each of vLLM's steps."""
    if not oldest.token_ids:
        return random.Random(oldest.request.seed)
    # A row that goes on must not get the numbers that chose its first tokens again.
    return random.Random(f"{oldest.request.seed}/after {len(oldest.token_ids)}")


def _zero_adapter(model: PreTrainedModel) -> Adapter:
    """An adapter that changes nothing. Given none at all, some releases keep using the last one."""
    name, layer = next(iter(text_model.layers(model).items()))
    return {name: (torch.zeros(1, layer.in_features), torch.zeros(layer.out_features, 1))}


def _keywords(row: Row) -> dict[str, Any]:
    """The arguments of vLLM's SamplingParams."""
    params = row.params
    seed = None
    if params.seed is not None:
        seed = random.Random(row.request.seed).getrandbits(31) + len(row.token_ids)
    return {
        # The server has divided the logits by the temperature already.
        "temperature": 1.0 if params.temperature else 0.0,
        "top_p": params.top_p,
        "top_k": params.top_k or -1,
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "max_tokens": row.remaining,
        # vLLM's copy of the tokenizer is as it was at the start. Ours may have changed since.
        "ignore_eos": True,
        "stop_token_ids": [*row.eos_ids, *(params.stop_token_ids or ())],
        "seed": seed,
    }
