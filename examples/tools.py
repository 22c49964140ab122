"""Teaches a model to call a calculator for products that are too hard to do in its head. It wants a GPU.

python examples/tools.py
"""

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, ask, evaluate, load_prompts
from fastgrpo.rewards import answer_match

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def main(model_name=MODEL, output_dir="outputs/tools", steps=100, tokens=192):
    model, _ = FastModel.from_pretrained(model_name)
    model = FastModel.get_peft_model(model)
    rows = [
        {"prompt": f"What is {n} times {3 * n + 7}?", "answer": n * (3 * n + 7)}
        for n in range(1000, 1300)
    ]
    train_rows, test_rows = load_prompts(rows).as_chat().hold_out(0.1)

    config = GRPOConfig(output_dir=output_dir, max_steps=steps, max_completion_length=tokens)
    GRPOTrainer(model, answer_match, config, train_rows, tools=[multiply]).train()
    print(evaluate(model, answer_match, test_rows, tools=[multiply], max_completion_length=tokens))
    print(ask(model, "What is 4321 times 8765?", tools=[multiply]))


if __name__ == "__main__":
    main()
