"""SmolLM2-135M never writes a list backwards, so GRPO alone learns nothing. With hints it does.

    python examples/backwards.py

It takes about three minutes on a CPU. docs/teaching.md compares hints with a warm start and a teacher.
"""

import itertools
import random
import re

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, evaluate, load_prompts

WORDS = (
    *("apple", "bread", "button", "candle", "castle", "chair", "cloud", "flower"),
    *("forest", "garden", "hammer", "horse", "ladder", "lemon", "mirror", "ocean"),
    *("pencil", "piano", "pillow", "rabbit", "river", "rocket", "tiger", "window"),
)


def problems(count):
    """No two have the same five words, in any order."""
    generator = random.Random(0)
    rows = []
    for five in generator.sample(list(itertools.combinations(WORDS, 5)), count):
        words = generator.sample(five, 5)
        prompt = f"List: {', '.join(words)}. Write the list backwards."
        rows.append({"prompt": prompt, "solution": ", ".join(reversed(words))})
    return rows


def is_right(completions, solution, **_):
    said = [re.findall("[a-z]+", messages[-1]["content"].lower()) for messages in completions]
    return [float(words == right.split(", ")) for words, right in zip(said, solution, strict=True)]


def main(
    name="HuggingFaceTB/SmolLM2-135M-Instruct",
    output_dir="outputs/backwards",
    steps=30,
    held_out=200,
):
    model, _ = FastModel.from_pretrained(name, max_seq_length=256, load_in_4bit=False)
    model = FastModel.get_peft_model(model)
    rows = load_prompts(problems(1000 + held_out)).as_chat("Answer briefly.")
    config = GRPOConfig(
        output_dir=output_dir, max_steps=steps, max_completion_length=12, hint_column="solution"
    )
    GRPOTrainer(model, is_right, config, rows[:1000]).train()
    print(evaluate(model, is_right, rows[1000:], num_generations=1))


if __name__ == "__main__":
    main()
