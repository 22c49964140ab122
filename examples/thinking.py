"""Teaches a thinking model to reach its answer within a short thought. It wants a GPU.

python examples/thinking.py
"""

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, ask, evaluate, load_prompts
from fastgrpo.rewards import answer_match

MODEL = "Qwen/Qwen3-0.6B"


def main(model_name=MODEL, output_dir="outputs/thinking", steps=100, tokens=256):
    model, _ = FastModel.from_pretrained(model_name)
    model = FastModel.get_peft_model(model)
    rows = [
        {"prompt": f"What is {n} * 7 - {n + 13}?", "answer": 6 * n - 13} for n in range(100, 400)
    ]
    train_rows, test_rows = load_prompts(rows).as_chat("Put the answer in \\boxed{}.").hold_out(0.1)
    # A thought that is still open after three quarters of the tokens is closed, and the rest are for the answer.
    limits = {"max_completion_length": tokens, "thinking_budget": tokens * 3 // 4}

    config = GRPOConfig(output_dir=output_dir, max_steps=steps, **limits)
    GRPOTrainer(model, answer_match, config, train_rows).train()
    print(evaluate(model, answer_match, test_rows, **limits))
    print(ask(model, "What is 512 * 7 - 525?"))


if __name__ == "__main__":
    main()
