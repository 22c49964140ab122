"""Stops once the model no longer improves, and keeps its best checkpoint. It runs on a CPU.

The prompts that choose the checkpoint flatter it a little, so the final score is from a third set.

    python examples/best_checkpoint.py
"""

import random

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, evaluate, load_prompts
from fastgrpo.rewards import answer_match

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(model_name=MODEL, output_dir="outputs/best_checkpoint", steps=200, tokens=16):
    model, _ = FastModel.from_pretrained(model_name, load_in_4bit=False)
    model = FastModel.get_peft_model(model)
    triples = [random.Random(seed).sample(range(10, 100), 3) for seed in range(600)]
    rows = [
        {"prompt": "Which is the largest: {}, {} or {}?".format(*x), "answer": max(x)}
        for x in triples
    ]
    rest, test_rows = load_prompts(rows).as_chat("Answer briefly.").hold_out(0.1)
    train_rows, validation_rows = rest.hold_out(0.1)

    config = GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        max_completion_length=tokens,
        per_device_train_batch_size=32,
        eval_steps=max(steps // 20, 1),  # Score the validation rows this often,
        early_stopping_patience=3,  # and stop after three scores in a row that are no better.
        num_generations_eval=1,
        per_device_eval_batch_size=64,
    )
    GRPOTrainer(model, answer_match, config, train_rows, validation_rows).train()
    print(evaluate(model, answer_match, test_rows, max_completion_length=tokens))


if __name__ == "__main__":
    main()
