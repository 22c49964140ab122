"""Random sequences of what people do with a run, with the folder's promises checked after each."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest

from tests.cli.runs import INTERRUPTED, card, command, report, script, seen, weights

ACTIONS = ("go on", "go on", "interrupt", "interrupt", "rerun", "grow", "swap", "move", "branch")


class Story:
    """What has happened so far, from the outside: by the reward function's log and the files."""

    def __init__(self, seed, is_patient):
        self.random = random.Random(seed)
        self.is_patient = is_patient
        self.folder = "out"
        self.step = 0  # the last that was taken
        self.planned = 0
        self.result = 0
        self.scores = {step: self.random.random() for step in range(1, 99)}
        self.scored = set()  # the steps that were evaluated in training, on today's data
        self.trained = set()
        self.rows = 24
        self.weights = {}
        self.was_cut_short = False  # in an evaluation

    def train(self, run, steps, stop=None):
        self.planned = steps
        script(scores=self.scores, stop=stop)
        status = run(f"--max-steps {steps}")
        assert status == (INTERRUPTED if stop else 0)
        script()
        last = stop[0] if stop else steps
        due = {step for step in range(self.step, last + 1) if step and step % 2 == 0}
        self.scored |= due - {self.step, stop[0] if stop and stop[1] else None} | self.missed()
        self.was_cut_short = stop is not None and stop[1]
        self.step = last
        self.result = last
        if not stop:
            self.scored.add(last)
            if self.is_patient:
                self.result = max(self.scored, key=self.scores.get)
        self.check_prompts()

    def missed(self):
        """A run that was stopped in an evaluation makes up for it."""
        return {self.step} if self.was_cut_short else set()

    def resumed(self, flags):
        return command(f"train {self.folder} --trust-job {flags}")

    def act(self, action):
        more = max(self.planned, self.step + self.random.randint(2, 3))
        if action == "go on":
            self.train(self.resumed, more)
        elif action == "interrupt":
            step = self.step + self.random.randint(1, 2)
            in_evaluation = self.is_patient and step % 2 == 0 and self.random.random() < 0.7
            self.train(self.resumed, step + 2, stop=[step, in_evaluation])
        elif action == "rerun":
            self.train(self.resumed, self.planned)
        elif action in ("grow", "swap"):
            letter = "q" if action == "grow" else self.random.choice("rstuvwxyz") + str(self.step)
            self.rows += 30
            rows = [f"{letter}{number},0,a\n" for number in range(self.rows)]
            Path("rows.csv").write_text("prompt,answer,kind\n" + "".join(rows))
            self.scored = set()
            self.was_cut_short = False
            self.train(self.resumed, more, stop=None)
        elif action == "move":
            self.folder = str(Path(self.folder).rename(f"{self.folder}-moved"))
        else:
            fork = f"{self.folder}-fork"
            self.train(lambda flags: self.resumed(f"{flags} --output-dir {fork}"), more)
            shutil.rmtree(self.folder)
            self.folder = fork

    def check_prompts(self):
        for is_evaluation, prompt, _ in seen():
            if is_evaluation:
                assert prompt[0]["content"] not in self.trained
            else:
                self.trained.add(prompt[0]["content"])

    def check(self, capsys):
        for checkpoint in Path(self.folder).glob("checkpoint-*"):
            step = int(checkpoint.name.partition("-")[2])
            assert self.weights.setdefault(step, weights(checkpoint)) == weights(checkpoint)
        assert Path(self.folder, f"checkpoint-{self.step}").exists()

        shutil.rmtree("exported", ignore_errors=True)
        assert command(f"export {self.folder} --to lora --output-dir exported") == 0
        assert weights("exported") == self.weights[self.result]
        assert re.search(rf"(trained for|weights of step) {self.result}\b", card("exported"))
        for sentence in re.findall(r"The held-out reward went from \S+ to \S+", card("exported")):
            assert sentence in report(self.folder)

        capsys.readouterr()
        flags = "--trust-job --json --no-everyday --num-generations 3"
        assert command(f"eval {self.folder} {flags}") == 0
        assert json.loads(capsys.readouterr().out)["step"] == self.result
        self.check_prompts()


def play(start, capsys, seed):
    story = Story(seed, is_patient=seed % 3 > 0)
    patience = "--early-stopping-patience 99 --eval-steps 2" if story.is_patient else ""
    story.train(lambda flags: start(f"{flags} {patience} --save-total-limit 2"), 3)
    for _ in range(6):
        story.check(capsys)
        story.act(story.random.choice(ACTIONS))
    story.check(capsys)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(x, marks=pytest.mark.matrix_only) for x in range(3, 12))]
)
@pytest.mark.slow
@pytest.mark.newest
def test_the_promises_hold(start, capsys, seed):
    play(start, capsys, seed)
