"""Teaches a model a style that no rule can check, with another model as the judge. It wants a GPU.

The judge is any server that speaks OpenAI's chat protocol. Give its address and its model's name. If it needs a key,
put that in OPENAI_API_KEY. Each completion is one request, so 100 steps make 800.

    python examples/judge.py http://localhost:8000/v1 my-judge
"""

import sys

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, ask, evaluate, load_prompts
from fastgrpo.rewards import llm_judge

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
RUBRIC = (
    "A good reply apologises once, offers one concrete next step, and has at most two sentences."
)
THINGS = [
    "kettle",
    "laptop",
    "lamp",
    "printer",
    "drill",
    "radio",
    "blender",
    "fan",
    "camera",
    "heater",
]
TROUBLES = [
    "has not arrived",
    "arrived broken",
    "was billed twice",
    "is the wrong colour",
    "stopped working",
]


def main(address, judge_name, model_name=MODEL, output_dir="outputs/judge", steps=100, tokens=96):
    model, _ = FastModel.from_pretrained(model_name)
    model = FastModel.get_peft_model(model)
    rows = [{"prompt": f"My {thing} {trouble}."} for thing in THINGS for trouble in TROUBLES]
    train_rows, test_rows = (
        load_prompts(rows).as_chat("You answer a shop's customers.").hold_out(0.2)
    )
    judge = llm_judge(RUBRIC, model=judge_name, base_url=address)

    config = GRPOConfig(output_dir=output_dir, max_steps=steps, max_completion_length=tokens)
    GRPOTrainer(model, judge, config, train_rows).train()
    print(evaluate(model, judge, test_rows, pass_reward=0.8, max_completion_length=tokens))
    print(ask(model, "My toaster caught fire."))


if __name__ == "__main__":
    main(*sys.argv[1:])
