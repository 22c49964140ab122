"""All code that uses vLLM, for its releases from 0.6.6 on.

Each module imports vLLM only when a function needs it. These are the changes that they absorb:

- 0.6.6 has no `validate_legal` and no sleep mode, and refuses rsLoRA (`lora`, `cache`).
- 0.7 adds sleep mode, which releases the weights too (`cache`).
- 0.11 drops the first engine and its filtered log-probs (`logprobs`), and stops transposing LoRA's
  matrices (`lora`).
- 0.12 and 0.13 move `LoRAModel` and drop xformers (`lookup`, `options`), and a notebook's stdout
  breaks their start (`isolation`).
- By 0.19 the cache is released while a step may still run (`cache`), and its size is part of the
  compile cache's key (`compiling`).
- 0.20 has no code for sm_70 (`kernels`).
- 0.28 moves bitsandbytes to a plugin, which crashes 0.27.1, and turns FlashInfer's sampler on and
  pinned memory off under WSL2 (`options`).
- 0.35 runs Llama, Qwen2 and Phi-3 on transformers' classes, where Phi-3's fused layer loses its
  adapter (`weights`), and adds `release_kv_cache_memory` (`cache`).
"""

KNOWN_RELEASES = "0.7.3, 0.10.2, 0.13.0, 0.19.1, 0.35.0 and 0.36.0"
