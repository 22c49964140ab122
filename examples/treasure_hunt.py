"""SmolLM2-135M learns a text game of three turns, on a CPU in a few minutes.

    python examples/treasure_hunt.py

In each place a note names the next one, and one wrong move loses. So no plan works without the observations, and the
model must tell the note's place from those where it has been. The held-out hunts use places that training never saw.
"""

import argparse
import random
import re
from functools import partial

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, evaluate

TRAINING = [
    "kitchen",
    "garden",
    "cellar",
    "attic",
    "library",
    "garage",
    "tower",
    "barn",
    "hall",
    "bedroom",
    "shed",
]
HELD_OUT = ["forest", "museum", "station", "cave", "school", "market", "harbour", "church"]
SCENES = [
    "You are in the {here}. A note says: go to the {there}.",
    "A note says to try the {there}. You are in the {here}.",
    "The {here} is empty, but a map points to the {there}.",
    "Footprints lead to the {there}, away from the {here}.",
]
MOVES = 3


class TreasureHunt:
    def __init__(self, places=TRAINING):
        self.places = places

    def reset(self, seed):
        self.random, self.moves = random.Random(seed), 0
        self.route = self.random.sample(self.places, MOVES + 1)
        return self.scene()

    def step(self, text):
        if set(re.findall(r"\w+", text.lower())) & set(self.places) != {self.route[self.moves + 1]}:
            return "You are lost.", 0.0, True
        self.moves += 1
        is_found = self.moves == MOVES
        return "You find the treasure." if is_found else self.scene(), 1 / MOVES, is_found

    def scene(self):
        here, there = self.route[self.moves : self.moves + 2]
        return self.random.choice(SCENES).format(here=here, there=there) + " Where do you go?"


def won(environments, **_):
    return [float(hunt.moves == MOVES) for hunt in environments]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--games", type=int, default=200, help="how many held-out games to play")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", default="outputs/treasure_hunt")
    args = parser.parse_args()

    model, _ = FastModel.from_pretrained(args.model, max_seq_length=256, load_in_4bit=False)
    model = FastModel.get_peft_model(model, random_state=args.seed)
    row = {
        "prompt": [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": ""},
        ]
    }
    limits = {"max_turn_length": 8, "max_completion_length": 160}
    config = GRPOConfig(
        output_dir=args.output_dir,
        max_steps=args.steps,
        per_device_train_batch_size=32,
        num_generations=4,
        seed=args.seed,
        save_strategy="no",
        **limits,
    )
    GRPOTrainer(model, args=config, train_dataset=[row] * 1000, environment=TreasureHunt).train()
    held_out = partial(TreasureHunt, HELD_OUT)
    print("pass@1 is the share of the games that are won.")
    print(
        evaluate(model, won, [row] * args.games, environment=held_out, num_generations=1, **limits)
    )


if __name__ == "__main__":
    main()
