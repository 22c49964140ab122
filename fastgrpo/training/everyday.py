"""Whether a model has got worse at other things: its loss on everyday answers."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fastgrpo.engine.params import SamplingParams
from fastgrpo.policy import engines, tokens
from fastgrpo.policy.endings import Endings
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from fastgrpo.training.batch import Batch, Sample
from fastgrpo.training.learner import Learner

PROMPTS = (
    "Why do leaves turn brown in autumn?",
    "Write a short note to thank a neighbour for watering my plants.",
    "How do I cook rice without a rice cooker?",
    "What should I pack for a weekend of walking in the hills?",
    "Explain to a child what a bank does.",
    "Tell a very short story about a lost umbrella.",
    "Translate into French: the train leaves at noon.",
    "Write a Python function that reverses a string.",
    "I cannot sleep before an exam. What might help?",
    "What is the difference between weather and climate?",
    "Suggest three names for a small bakery.",
    "Who were the Romans, and what did they build?",
    "Say this more politely: send me the file now.",
    "My bicycle has a flat tyre. What do I do first?",
    "Write four lines of verse about the sea.",
    "Is it better to rent or to buy a home?",
)
_TOKENS = 48  # of each answer
# A few that are written out, since a run looks at them often and cannot wait for sampling.
_WRITTEN = {
    "Why do leaves turn brown in autumn?": "The tree stops making the green pigment in them.",
    "What does a bank do?": "It keeps people's money safe, and lends some of it to others.",
    "How do I cook rice?": "Boil it in water for about fifteen minutes, and then let it rest.",
}
_WRITTEN_TOKENS = 16  # of each question and answer, so that they fit wherever training does


def base_answers(policy: Policy) -> Batch:
    """The likeliest answers of the model as it is now. A prompt that does not fit is left out."""
    prompts = [tokens.encode(_asked(text, policy), policy.tokenizer, {}) for text in PROMPTS]
    prompts = [ids for ids in prompts if 0 < len(ids) < policy.max_seq_length]
    endings = Endings.of(policy.model, policy.tokenizer, {})
    params = SamplingParams(temperature=0, max_tokens=_TOKENS, stop_token_ids=endings.token_ids)
    groups = engines.generate(policy, prompts, params) if prompts else []
    samples = []
    for episode, (ids, (answer,)) in enumerate(zip(prompts, groups, strict=True)):
        length = len(answer.token_ids)
        samples.append(
            Sample(ids, tuple(answer.token_ids), (True,) * length, episode, (1.0,) * length)
        )
    return Batch(samples, [1.0] * len(samples), group_size=1)


def written_answers(policy: Policy) -> Batch:
    """As plain text, which a model with any chat template, or with none, can read."""
    most = min(max(policy.max_seq_length // 2, 1), _WRITTEN_TOKENS)
    samples = []
    for episode, (question, answer) in enumerate(_WRITTEN.items()):
        prompt = tokens.encode(question, policy.tokenizer, {})[:most]
        ids = tuple(policy.tokenizer.encode(f" {answer}", add_special_tokens=False))[:most]
        samples.append(Sample(prompt, ids, (True,) * len(ids), episode, (1.0,) * len(ids)))
    return Batch(samples, [1.0] * len(samples), group_size=1)


def losses(policy: Policy, answers: Batch) -> Tensor:
    """For each answer, the mean over its tokens, in nats."""
    learner = Learner(Scorer(policy))
    found = learner.read(answers, "logprobs", lambda _: True, temperature=1.0)
    return torch.tensor([-fmean(values or ()) for values in found], dtype=torch.float64)


def _asked(text: str, policy: Policy) -> str | Sequence[dict[str, Any]]:
    if policy.tokenizer.chat_template:
        return [{"role": "user", "content": text}]
    return f"Question: {text}\nAnswer:"
