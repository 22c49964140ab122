"""The treasure hunt, played by an agent that knows only the OpenAI client. It learns on a CPU in minutes.

    python examples/own_agent.py

Afterwards, `fastgrpo serve outputs/own_agent` offers the trained model to the same code.
"""

import argparse
from functools import partial

import openai
from treasure_hunt import HELD_OUT, MOVES, TRAINING, TreasureHunt

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, evaluate


async def hunter(row, endpoint, places=TRAINING):
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    hunt = TreasureHunt(places)
    scene = hunt.reset(endpoint.seed)
    messages = [{"role": "system", "content": "Answer briefly."}]
    is_over = False
    while not is_over:
        messages.append({"role": "user", "content": scene})
        reply = await client.chat.completions.create(
            model=endpoint.model, messages=messages, max_tokens=8
        )
        move = reply.choices[0].message.content
        messages.append({"role": "assistant", "content": move})
        scene, _, is_over = hunt.step(move)
    return hunt.moves / MOVES


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--games", type=int, default=200, help="how many held-out games to play")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", default="outputs/own_agent")
    args = parser.parse_args()

    model, _ = FastModel.from_pretrained(args.model, max_seq_length=512, load_in_4bit=False)
    model = FastModel.get_peft_model(model, random_state=args.seed)
    config = GRPOConfig(
        output_dir=args.output_dir,
        max_steps=args.steps,
        per_device_train_batch_size=32,
        num_generations=4,
        seed=args.seed,
        save_strategy="no",
    )
    GRPOTrainer(model, args=config, agent=hunter).train()
    held_out = partial(hunter, places=HELD_OUT)
    print("pass@1 is the share of the games that are won.")
    print(evaluate(model, None, [{}] * args.games, agent=held_out, num_generations=1))


if __name__ == "__main__":
    main()
