"""Shows a model a few worked examples first, since it would never use the tags by itself. It runs on a CPU.

The table at the end tells the two gains apart: that of the warm start, and that of GRPO.

    python examples/warm_up.py
"""

import random

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, evaluate, load_prompts, warm_start
from fastgrpo.rewards import answer_match

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tagged_answer(completions, answer, **_):
    """Only a right answer inside the tags counts."""
    right = answer_match(completions=completions, answer=answer)
    return [
        score * ("<answer>" in chat[0]["content"])
        for score, chat in zip(right, completions, strict=True)
    ]


def main(model_name=MODEL, output_dir="outputs/warm_up", steps=30, tokens=16):
    model, _ = FastModel.from_pretrained(model_name, load_in_4bit=False)
    model = FastModel.get_peft_model(model)
    pairs = [random.Random(seed).sample(range(10, 100), 2) for seed in range(400)]
    rows = [{"prompt": f"Which is smaller, {a} or {b}?", "answer": min(a, b)} for a, b in pairs]
    train_rows, test_rows = load_prompts(rows).as_chat().hold_out(0.1)

    warm_start(
        model,
        [row | {"completion": f"<answer>{row['answer']}</answer>"} for row in train_rows[:40]],
        max_steps=20,
    )
    config = GRPOConfig(output_dir=output_dir, max_steps=steps, max_completion_length=tokens)
    GRPOTrainer(model, tagged_answer, config, train_rows).train()
    print(evaluate(model, tagged_answer, test_rows, max_completion_length=tokens))


if __name__ == "__main__":
    main()
