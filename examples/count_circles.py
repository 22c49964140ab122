"""Teaches SmolVLM to count the circles in a picture, and to leave the squares out. It runs on a CPU.

    python examples/count_circles.py

The pictures are drawn here, with one to four circles in equal shares, so a model that does not look gets 25% right.
Afterwards, open report.html in the output folder to see pictures beside the model's answers.
"""

import argparse
import random

from PIL import Image, ImageDraw

from fastgrpo import FastVisionModel, GRPOConfig, GRPOTrainer, evaluate

QUESTION = "How many circles are there? Answer with a number."
COLOURS = ("red", "green", "blue", "orange", "purple")
CELL = 96  # pixels. A picture has three cells each way, with at most one shape in each.


def picture_row(seed):
    generator, circles = random.Random(seed), seed % 4 + 1
    image = Image.new("RGB", (3 * CELL, 3 * CELL), "white")
    draw = ImageDraw.Draw(image)
    for number, cell in enumerate(generator.sample(range(9), circles + generator.randint(1, 3))):
        left, top = (CELL * place + generator.randint(8, 28) for place in divmod(cell, 3))
        shape = draw.ellipse if number < circles else draw.rectangle
        shape((left, top, left + 60, top + 60), fill=generator.choice(COLOURS))
    return {
        "prompt": [{"role": "user", "content": QUESTION}],
        "image": image,
        "answer": str(circles),
    }


def correct(completions, answer, **_):
    return [
        float(chat[0]["content"].strip(" .\n") == count)
        for chat, count in zip(completions, answer, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--output-dir", default="outputs/count_circles")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument(
        "--pictures", type=int, default=64, help="to train on, and as many again are held out"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    model, processor = FastVisionModel.from_pretrained(options.model, load_in_4bit=False)
    # SmolVLM would cut each picture into 17 tiles, which these small ones do not need.
    processor.image_processor.do_image_splitting = False
    model = FastVisionModel.get_peft_model(model, r=16, random_state=options.seed)
    rows = [picture_row(seed) for seed in range(2 * options.pictures)]

    config = GRPOConfig(
        output_dir=options.output_dir,
        overwrite_output_dir=True,
        max_steps=options.steps,
        per_device_train_batch_size=32,
        max_completion_length=4,
        seed=options.seed,
        save_strategy="no",
    )
    GRPOTrainer(
        model, correct, config, rows[: options.pictures], processing_class=processor
    ).train()
    print(
        evaluate(
            model, correct, rows[options.pictures :], num_generations=8, max_completion_length=4
        )
    )


if __name__ == "__main__":
    main()
