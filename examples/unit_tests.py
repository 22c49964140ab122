"""Teaches a model to write small functions that pass their tests. It wants a GPU, and needs Linux.

The model's code is run, in the strongest sandbox that this machine has.

    python examples/unit_tests.py
"""

from functools import partial

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, evaluate, load_prompts
from fastgrpo.rewards import unit_tests

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"


def problem(divisor, rest):
    cases = [list(range(stop)) for stop in (0, 9, 40)]
    return {
        "prompt": f"Write a Python function total(xs) that sums each x in xs with x % {divisor} == {rest}.",
        "tests": [f"assert total({case}) == {sum(case[rest::divisor])}" for case in cases],
    }


def main(model_name=MODEL, output_dir="outputs/unit_tests", steps=100, tokens=192):
    model, _ = FastModel.from_pretrained(model_name)
    model = FastModel.get_peft_model(model)
    rows = [problem(divisor, rest) for divisor in range(2, 16) for rest in range(divisor)]
    train_rows, test_rows = (
        load_prompts(rows).as_chat("Answer with one block of Python.").hold_out(0.1)
    )
    reward = partial(unit_tests, partial_credit=True, max_seconds=2)

    config = GRPOConfig(output_dir=output_dir, max_steps=steps, max_completion_length=tokens)
    GRPOTrainer(model, reward, config, train_rows).train()
    print(evaluate(model, reward, test_rows, max_completion_length=tokens))


if __name__ == "__main__":
    main()
