"""One vLLM in this process, from start to shutdown."""

import gc
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from fastgrpo.patches.vllm import cache, compiling, isolation, leftovers, options, weights
from fastgrpo.patches.vllm.logprobs import at_temperature
from fastgrpo.patches.vllm.lookup import find
from fastgrpo.patches.vllm.lora import Adapter, AdapterSlot

# A request's id, its new tokens with their log-probs, and whether it has ended.
Output = tuple[str, list[tuple[int, float]], bool]


class Server:
    """vLLM on the trainer's weights.

    It keeps their storage alive, but holds no reference to the trainer's model.
    """

    # vLLM's process groups are global, so a process has only one.
    _running: ClassVar["Server | None"] = None

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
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
        self._copied: set[str] = set()
        self.calls: Counter[int] = Counter()  # under each of torch's seeds
        self._lora_request: Any = None
        self._request_ids = itertools.count()
        self._released = False
        self._stream = isolation.OwnStream(settings.device)
        self._owns_process_group = not torch.distributed.is_initialized()
        # vLLM reads its config and tokenizer from a folder. With this one it needs no Hub, and
        # finds no weights.
        self._folder = tempfile.TemporaryDirectory(prefix="fastgrpo-vllm-")
        with self.stopped_on_error():
            config.save_pretrained(self._folder.name)
            tokenizer.save_pretrained(self._folder.name)
            self._start(parameters)

    def _start(self, parameters: Mapping[str, Tensor]) -> None:
        def load(model: nn.Module) -> None:
            self.model = model
            self._copied = weights.share(parameters, model)

        settings = self.settings
        arguments = options.arguments(settings)
        for name, value in options.environment(settings).items():
            os.environ.setdefault(name, value)
        if settings.device.type == "cuda":
            # Older releases move to a new stream without waiting for ours.
            torch.cuda.synchronize(settings.device)
        with ExitStack() as stack:
            stack.enter_context(isolation.process_settings_kept())
            stack.enter_context(isolation.with_real_stdout())
            stack.enter_context(isolation.on_device(settings.device))
            stack.enter_context(self._alone())
            stack.enter_context(isolation.own_randomness(settings.device, 0))
            if settings.releases_cache:
                stack.enter_context(cache.only_the_cache_pooled())
            stack.enter_context(compiling.with_a_lasting_key(self._folder.name, settings))
            stack.enter_context(weights.loading_by(load, arguments["load_format"]))
            self.llm = find("LLM", "vllm")(self._folder.name, **arguments)
        if self.model is None:
            raise ValueError("it did not ask for its weights where we supply them")
        runner = self.llm.llm_engine.model_executor.driver_worker.model_runner
        self._slot = AdapterSlot(runner.lora_manager, self._folder.name)
        isolation.excuse_process_group()
        self.release_cache()

    def _alone(self) -> AbstractContextManager[None]:
        if self._owns_process_group:
            return nullcontext()
        return isolation.apart_from_other_ranks()

    @property
    def is_running(self) -> bool:
        return Server._running is self

    def unshared(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """The names of the parameters that vLLM should share, but whose storage it does not use."""
        held = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        names = []
        for name, parameter in parameters.items():
            if name not in self._copied and parameter.untyped_storage().data_ptr() not in held:
                names.append(name)
        return names

    @contextmanager
    def stopped_on_error(self) -> Iterator[None]:
        """Make every call into vLLM inside this block, where it has its own stream.

        An error or an interrupt leaves its scheduler in an unknown state, so it must start again.
        """
        try:
            with self._stream.entered():
                yield
        except BaseException as error:
            self.stop(after=error)
            raise

    def begin(self, adapter: Adapter) -> None:
        """Take the KV cache back if it was released, and use `adapter` for the next requests."""
        assert self._slot is not None
        self._restore()
        renamed = {}
        for name, factors in adapter.items():
            # The patterns in vLLM's table of names may end with a dot.
            their_name = weights.in_their_words(f"{name}.", self.model)[:-1]
            renamed[their_name] = factors
        self._lora_request = self._slot.fill(renamed)

    def add(
        self, prompt_ids: Sequence[int], keywords: Mapping[str, Any], suppressed: Sequence[int] = ()
    ) -> str:
        """Queue a request, with keywords for vLLM's SamplingParams. Returns its id."""
        if suppressed and not self._is_first_engine:
            bias = dict.fromkeys(suppressed, -100.0)  # the lowest that vLLM takes
            keywords = {**keywords, "logit_bias": bias}
        new_tokens_only = find("RequestOutputKind", "vllm.sampling_params").DELTA
        params = find("SamplingParams", "vllm")(
            **keywords, logprobs=0, detokenize=False, output_kind=new_tokens_only
        )
        name = str(next(self._request_ids))
        prompt = {"prompt_token_ids": list(prompt_ids)}
        self.llm.llm_engine.add_request(name, prompt, params, lora_request=self._lora_request)
        return name

    def step(self, temperature: float, seed: int, suppressed: Sequence[int] = ()) -> list[Output]:
        """Run one forward pass.

        The log-probs are at `temperature`. `seed` serves the requests that have no seed.
        """
        with (
            isolation.own_randomness(self.settings.device, seed),
            at_temperature(self.model, temperature, suppressed, first_engine=self._is_first_engine),
            torch.autocast(self.settings.device.type, enabled=False),
        ):
            results = self.llm.llm_engine.step()
        return [
            (result.request_id, _new_tokens(result.outputs[0]), result.finished)
            for result in results
        ]

    @property
    def _is_first_engine(self) -> bool:
        return not hasattr(self.llm.llm_engine, "engine_core")

    def forget_prompts(self) -> None:
        """Empty the prefix cache, which belongs to the old adapter. Abort all requests first."""
        if hasattr(self.llm, "reset_prefix_cache"):
            self.llm.reset_prefix_cache()

    def release_cache(self) -> None:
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
        """Free all of vLLM's memory, even what the error `after` refers to. The weights stay."""
        if not self.is_running:
            return
        Server._running = None
        leftovers.clear_frames(after)
        # This fails if there is no room for the cache, or after an error on the device.
        with suppress(RuntimeError), self._stream.entered():
            cache.wait_for_the_last_step(self.settings.device)
            self._restore()  # Older releases cannot free what they have unmapped.
        with self._alone():
            self._shut_down_engine()
            find("destroy_model_parallel", "vllm.distributed")()
            find("destroy_distributed_environment", "vllm.distributed")()
        leftovers.clear_globals()
        self._folder.cleanup()
        gc.collect()
        if self.settings.releases_cache:
            cache.drop_pool()
        torch.cuda.empty_cache()

    def _shut_down_engine(self) -> None:
        """Stop vLLM's engine, and drop all our references to it."""
        engine = getattr(self.llm, "llm_engine", None)
        core = getattr(engine, "engine_core", None)
        if core:
            core.shutdown()
        if self.model is not None:
            leftovers.empty(self.model)
        self.llm = None
        self.model = None
        self._slot = None


def _new_tokens(output: Any) -> list[tuple[int, float]]:
    return [
        (token, output.logprobs[index][token].logprob)
        for index, token in enumerate(output.token_ids)
    ]
