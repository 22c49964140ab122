"""GPT-2 (124M) learns to write short TL;DR summaries, on any number of GPUs.

mpirun -n 2 python examples/tldr.py
"""

import argparse

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, load_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--data", default="trl-lib/tldr", help="posts that end in 'TL;DR:', in a column named prompt"
)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--output-dir", default="outputs/tldr")
args = parser.parse_args()


def about_ten_words(completions, **_):
    return [-abs(len(text.split()) - 10) / 10 for text in completions]


def words_of_the_post(prompts, completions, **_):
    def overlap(post, summary):
        words = summary.lower().split()
        return len(set(words) & set(post.lower().split())) / max(len(words), 1)

    return list(map(overlap, prompts, completions))


model, tokenizer = FastModel.from_pretrained(
    "openai-community/gpt2", max_seq_length=640, load_in_4bit=False
)
model = FastModel.get_peft_model(model)
config = GRPOConfig(
    output_dir=args.output_dir,
    max_steps=args.steps,
    max_completion_length=32,
    generation_kwargs={"stop": ["\n"]},
    disable_dropout=True,
)
GRPOTrainer(model, [about_ten_words, words_of_the_post], config, load_prompts(args.data)).train()
