"""One vLLM in this process, from start to shutdown."""

import gc
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from fastgrpo.patches.vllm import cache, compiling, isolation, leftovers, options, weights
from fastgrpo.patches.vllm.logprobs import at_temperature
from fastgrpo.patches.vllm.lookup import find
from fastgrpo.patches.vllm.lora import Adapter, AdapterSlot

# A prompt's tokens, and keywords for vLLM's SamplingParams.
Request = tuple[Sequence[int], Mapping[str, Any]]


class Server:
    """It keeps the shared storage alive, and holds no reference to the trainer's model."""

    _running: ClassVar["Server | None"] = None  # vLLM's process groups are global, so a process has one.

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: PretrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        settings: options.Settings,
    ) -> None:
        Server.stop_running()
        Server._running = self
        self.settings = settings
        self.llm: Any = None
        self.model: Any = None  # vLLM's own
        self._slot: AdapterSlot | None = None
        self.calls: Counter[int] = Counter()  # under each of torch's seeds
        self._released = False
        self._owns_process_group = not torch.distributed.is_initialized()
        # vLLM reads its config and tokenizer from a folder. With this one it needs no Hub, and finds no weights.
        self._folder = tempfile.TemporaryDirectory(prefix="fastgrpo-vllm-")
        try:
            config.save_pretrained(self._folder.name)
            tokenizer.save_pretrained(self._folder.name)
            self._start(parameters)
        except BaseException as error:
            self.stop(after=error)
            raise

    def _start(self, parameters: Mapping[str, nn.Parameter]) -> None:
        def load(model: nn.Module) -> None:
            self.model = model
            weights.share(parameters, model)

        settings = self.settings
        arguments = options.arguments(settings)
        for name, value in options.environment(settings).items():
            os.environ.setdefault(name, value)
        if settings.device.type == "cuda":
            torch.cuda.synchronize(settings.device)  # vLLM moves this thread to a stream of its own.
        with ExitStack() as stack:
            stack.enter_context(isolation.process_settings_kept())
            stack.enter_context(isolation.with_real_stdout())
            stack.enter_context(isolation.on_device(settings.device))
            stack.enter_context(self._alone())
            stack.enter_context(isolation.own_randomness(settings.device, 0))
            stack.enter_context(cache.only_the_cache_pooled() if settings.releases_cache else nullcontext())
            stack.enter_context(compiling.with_a_lasting_key(self._folder.name, settings))
            stack.enter_context(weights.loading_by(load, arguments["load_format"]))
            self.llm = find("LLM", "vllm")(self._folder.name, **arguments)
        if self.model is None:
            raise ValueError("it did not ask for its weights where we supply them")
        runner = self.llm.llm_engine.model_executor.driver_worker.model_runner
        self._slot = AdapterSlot(runner.lora_manager, self._folder.name)
        isolation.excuse_process_group()
        self._release()

    def _alone(self) -> AbstractContextManager[None]:
        return nullcontext() if self._owns_process_group else isolation.apart_from_other_ranks()

    @property
    def is_running(self) -> bool:
        return Server._running is self

    def unshared(self, parameters: Mapping[str, nn.Parameter]) -> list[str]:
        """The names of those whose storage vLLM's model does not use."""
        held = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        return [name for name, parameter in parameters.items() if parameter.untyped_storage().data_ptr() not in held]

    def generate(
        self, requests: Sequence[Request], adapter: Adapter, temperature: float, seed: int
    ) -> list[list[tuple[int, float]]]:
        """Each request's tokens, with their log-probs at `temperature`."""
        assert self._slot is not None
        make_params = find("SamplingParams", "vllm")
        prompts = [{"prompt_token_ids": list(ids)} for ids, _ in requests]
        params = [make_params(**keywords, logprobs=0) for _, keywords in requests]
        first_engine = not hasattr(self.llm.llm_engine, "engine_core")
        try:
            self._restore()
            with (
                isolation.own_randomness(self.settings.device, seed),
                at_temperature(self.model, temperature, first_engine=first_engine),
                torch.autocast(self.settings.device.type, enabled=False),
            ):
                results = self.llm.generate(prompts, params, use_tqdm=False, lora_request=self._slot.fill(adapter))
            if hasattr(self.llm, "reset_prefix_cache"):
                self.llm.reset_prefix_cache()
            self._release()
        except BaseException as error:
            self.stop(after=error)  # Interrupted in mid-step, vLLM would go on with the old requests at the next call.
            raise
        outputs = [result.outputs[0] for result in results]
        return [
            [(token, step[token].logprob) for token, step in zip(output.token_ids, output.logprobs, strict=True)]
            for output in outputs
        ]

    def _release(self) -> None:
        if self.settings.releases_cache:
            cache.release(self.llm, self.settings.device)
            self._released = True

    def _restore(self) -> None:
        if self._released:
            cache.restore(self.llm, self.settings.device)
            self._released = False

    @classmethod
    def stop_running(cls) -> None:
        if cls._running is not None:
            cls._running.stop()

    def stop(self, after: BaseException | None = None) -> None:
        """Free all of vLLM's memory, also what the error `after` still refers to. The trainer keeps the weights."""
        if not self.is_running:
            return
        Server._running = None
        leftovers.clear_frames(after)
        with suppress(RuntimeError):  # with no room for the cache, or after an error on the device
            cache.wait_for_the_last_step(self.settings.device)
            self._restore()  # Older releases cannot free what they have unmapped.
        with self._alone():
            if core := getattr(getattr(self.llm, "llm_engine", None), "engine_core", None):
                core.shutdown()
            if self.model is not None:
                leftovers.empty(self.model)
            self.llm = self.model = self._slot = core = None
            find("destroy_model_parallel", "vllm.distributed")()
            find("destroy_distributed_environment", "vllm.distributed")()
        leftovers.clear_globals()
        self._folder.cleanup()
        gc.collect()
        if self.settings.releases_cache:
            cache.drop_pool()
        torch.cuda.empty_cache()
