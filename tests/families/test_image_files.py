"""Images as users keep them: beside a data file, in odd formats, missing, broken, huge or at an address."""

import functools
import http.server
import json
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastgrpo import load_prompts
from fastgrpo.cli import main
from fastgrpo.data.images import in_row, open_image
from tests.families import pictures, steps
from tests.families.pictures import QUESTION, noise
from tests.training.runs import make_trainer


def pixels(row):
    return [np.asarray(open_image(source)).tolist() for source in in_row(row["prompt"], row)[1]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "prompt,image\nWhat is this?,pictures/é 1.png\n"),
        ("rows.csv", '\ufeffprompt,images\r\nWhat is this?,"[""pictures/é 1.png""]"\r\n'),
        ("rows.csv", "Prompt, Image\nWhat is this?,pictures/e\u0301 1.png\n"),
        ("rows.jsonl", json.dumps({"prompt": "What is this?", "image": " pictures/é 1.png"})),
        (
            "rows.jsonl",
            json.dumps(
                {
                    "prompt": [
                        {"role": "user", "content": [{"type": "image", "path": "pictures/é 1.png"}]}
                    ]
                }
            ),
        ),
    ],
)
def test_a_path_starts_from_its_data_file(tmp_path, name, text):
    (tmp_path / "pictures").mkdir()
    noise(0).save(tmp_path / "pictures/é 1.png")
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    (row,) = load_prompts(tmp_path / name)
    assert pixels(row) == [np.asarray(noise(0)).tolist()]


def test_an_image_reads_as_a_viewer_shows_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned.
    noise(0).rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert open_image(tmp_path / "turned.png").tobytes() == noise(0).tobytes()
    assert open_image(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((2, 2), 2**15, np.uint16)).save(tmp_path / "deep.png")
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)


@pytest.fixture
def site(tmp_path):
    """The address of a picture on a server of our own, and the requests that the server has had."""
    requests = []
    noise(0).save(tmp_path / "a.png")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.png", requests
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "does not exist"),
        ("text", "cannot be read"),
        ("cut", "cannot be read"),
        ("huge", "has over 67,108,864 pixels"),
        ("address", "does not fetch unless you ask"),
    ],
)
def test_a_bad_image_is_named_with_its_row(family, tmp_path, site, fault, message):
    path = tmp_path / "bad.png"
    if fault == "huge":
        Image.new("1", (9000, 9000)).save(path)
    elif fault in ("text", "cut"):
        path.write_bytes(b"<html>" if fault == "text" else (tmp_path / "a.png").read_bytes()[:900])
    rows = [
        {"prompt": QUESTION, "image": image}
        for image in (noise(0), site[0] if fault == "address" else str(path))
    ]
    with pytest.raises(ValueError, match=f"In row 1, the image .*(bad|a).png.* {message}"):
        steps.step(pictures.load(family("qwen3_vl"))[0], tmp_path / "run", rows)
    assert site[1] == []


def test_an_address_is_fetched_when_asked_for(family, tmp_path, site):
    def gradient(image, **settings):
        rows = [{"prompt": QUESTION, "image": image}] * 2
        return steps.step(pictures.load(family("qwen3_vl"))[0], tmp_path / "run", rows, **settings)[
            0
        ]

    assert gradient(site[0], fetch_images=True).equal(gradient(noise(0), overwrite_output_dir=True))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": QUESTION, "image": noise(0)},
        {"prompt": "what?", "images": ["a.png"]},
        {"prompt": "what?", "IMAGE": "a.png"},
        {"prompt": [{"role": "user", "content": [{"type": "image", "image": noise(0)}]}]},
    ],
)
def test_a_text_model_refuses_images(llama, tmp_path, row):
    with pytest.raises(ValueError, match=r"In row 0, there is an image, and .* is a text model"):
        make_trainer(llama, tmp_path, steps.scattered, [row] * 2).train()


@pytest.mark.parametrize(
    ("name", "value", "warns"),
    [
        ("picture", "a.JPG", True),
        ("photos", [noise(0)], True),
        ("answer", "a.png", False),
        ("note", "png", False),
    ],
)
def test_images_in_a_column_of_another_name_are_not_passed_over_in_silence(
    llama, tmp_path, caplog, name, value, warns
):
    make_trainer(
        llama, tmp_path, steps.scattered, [{"prompt": "what?", name: value}] * 2, max_steps=2
    ).train()
    assert caplog.text.count(f"{name!r} seems to hold images") == warns


def test_the_command_line_trains_a_tower_on_a_table_of_paths(family, tmp_path):
    noise(0).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text(
        "prompt,image,answer\nWhat is this?,a.png,1\nAnd this?,a.png,2\n"
    )
    flags = "--max-steps 1 --max-completion-length 4 --num-generations 2 --finetune-vision-layers --load-in-4bit false"
    paths = [
        "--model",
        family("qwen3_vl"),
        "--data",
        tmp_path / "rows.csv",
        "--output-dir",
        tmp_path / "run",
    ]
    assert not main(["train", *map(str, paths), *flags.split()])
    assert b"model.visual." in (tmp_path / "run/adapter_model.safetensors").read_bytes()


def test_the_example_runs(family, tmp_path, monkeypatch, capsys):
    flags = [
        "--model",
        family("gemma3"),
        "--output-dir",
        str(tmp_path),
        "--steps=10",
        "--pictures=4",
    ]
    monkeypatch.setattr(sys, "argv", ["count_circles.py", *flags])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/count_circles.py"), run_name="__main__"
    )
    assert "pass@1" in capsys.readouterr().out
    assert "<img" in (tmp_path / "report.html").read_text()
