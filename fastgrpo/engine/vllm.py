"""The vLLM engine: an in-process vLLM on the training model's own weights, given a copy of each new adapter."""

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
    """vLLM schedules the rows, and its prefix cache shares a group's prompt. Our own rules say where a row ends."""

    server: Server
    adapter: Adapter | None = None  # None is the model's own
    _sent: dict[str, Row] = field(default_factory=dict, init=False)  # by vLLM's id
    _seeds: random.Random | None = field(default=None, init=False)  # None while paused
    _is_awake: bool = field(default=False, init=False)  # whether vLLM has its cache
    _has_adapter: bool = field(
        default=False, init=False
    )  # whether vLLM's copy of the adapter is up to date

    def advance(self, rows: list[Row]) -> None:
        with self.server.stopped_on_error():
            if self._seeds is None:
                # A row that goes on must not get the numbers that chose its first tokens again.
                seed, done = rows[0].request.seed, len(rows[0].token_ids)
                self._seeds = random.Random(f"{seed}/after {done}" if done else seed)
            if not self._has_adapter:
                self._is_awake = self._has_adapter = True
                adapter = text_model.renamed(self.model, self.adapter or lora_matrices(self.model))
                self.server.begin(adapter or _zero_adapter(self.model))
            self._abort_all_but(set(rows))
            sent, suppressed = set(self._sent.values()), rows[0].params.suppress_tokens or ()
            for row in [row for row in rows if row not in sent][
                : (self.max_rows or len(rows)) - len(sent)
            ]:
                self._sent[self.server.add(row.all_ids, _keywords(row), suppressed)] = row
            outputs = self.server.step(
                rows[0].params.temperature or 1.0, self._seeds.getrandbits(62), suppressed
            )
        for name, tokens, has_ended in outputs:
            if name in self._sent:
                row = self._sent.pop(name) if has_ended else self._sent[name]
                row.extend(tokens)
                if has_ended and not row.completion:  # vLLM had no room for more.
                    row.end("length")

    def pause(self) -> None:
        self._seeds = None

    def weights_changed(self) -> None:
        """Unfinished requests are aborted and added again, since no way of keeping them works in every release."""
        if self._has_adapter and self.server.is_running:
            with self.server.stopped_on_error():
                self._abort_all_but(set())
                self.server.forget_prompts()
        self._sent, self._seeds, self._has_adapter = {}, None, False

    @property
    def held_bytes(self) -> int:
        settings = self.server.settings
        return (
            settings.cache_bytes
            if self._is_awake and self.server.is_running and settings.releases_cache
            else 0
        )

    def free_memory(self) -> None:
        self.weights_changed()
        if self._is_awake and self.server.is_running:
            with self.server.stopped_on_error():
                self.server.release_cache()
        self._is_awake = False

    def new_seed(self) -> int:
        """It differs from call to call and follows `torch.manual_seed`, without drawing from torch's generator."""
        self.server.calls[seed := torch.initial_seed()] += 1
        return random.Random(f"{seed}/{self.server.calls[seed]}").getrandbits(62)

    def _abort_all_but(self, wanted: set[Row]) -> None:
        if names := [name for name, row in self._sent.items() if row not in wanted]:
            self.server.llm.llm_engine.abort_request(names)
            self._sent = {name: row for name, row in self._sent.items() if row in wanted}


def _zero_adapter(model: PreTrainedModel) -> Adapter:
    """An adapter that changes nothing. Given no adapter at all, some releases go on using the last one."""
    name, layer = next(iter(text_model.layers(model).items()))
    return {name: (torch.zeros(1, layer.in_features), torch.zeros(layer.out_features, 1))}


def _keywords(row: Row) -> dict[str, Any]:
    """For vLLM's SamplingParams."""
    params = row.params
    return {
        "temperature": 1.0
        if params.temperature
        else 0.0,  # The server has divided the logits already.
        "top_p": params.top_p,
        "top_k": params.top_k or -1,
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "max_tokens": row.remaining,
        "ignore_eos": True,  # vLLM's copy of the tokenizer is as it was at the start. Ours may have changed since.
        "stop_token_ids": [*row.eos_ids, *(params.stop_token_ids or ())],
        "seed": None
        if params.seed is None
        else random.Random(row.request.seed).getrandbits(31) + len(row.token_ids),
    }
