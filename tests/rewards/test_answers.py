import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastgrpo.rewards import answer_match
from fastgrpo.rewards.answers import numbers

GSM8K_STYLE = "She has 2 * 600 = <<2*600=1200>>1,200 beads.\n#### 1,200"


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("72", 72, 1),
        ("0", 0, 1),
        ("73", "72", 0),
        ("-72", "72", 0),
        ("172", "72", 0),
        ("48 + 24 = 72", "72", 1),
        ("She sold 48 and then 24, so 72 clips in all.", "72", 1),
        ("It is not 72 but 70.", "72", 0),
        ("The answer is $1,200.", GSM8K_STYLE, 1),
        ("#### 1200", GSM8K_STYLE, 1),
        ("600", GSM8K_STYLE, 0),
        ("<think>maybe 5</think><answer>\n7\n</answer> or 9", "7", 1),
        ("<think>7</think><answer>5</answer>", "7", 0),
        (r"So \boxed{\frac{1}{2}} of it, out of 4.", "0.5", 1),
        ("0.5", r"\frac{1}{2}", 1),
        (r"<answer>\sqrt{8}</answer>", r"2\sqrt{2}", 1),
        ("<answer>1 + x</answer>", "x + 1", 1),
        ("2", r"2\sqrt{2}", 0),
        ("<answer>paris.</answer>", "Paris", 1),
        ("on", "no", 0),
        ("", "72", 0),
        ("72", None, None),
        ("72", " ", None),
        ("To add 59 + 63, we need to", "122", 0),
        ("\\boxed{\\frac{120}{2}}", "60", 0),
        ("59 + 63 = 122", "122", 1),
        ("So $59+63=122$.", "122", 1),
        ("\\boxed{1{,}000.00}", "1000", 1),
    ],
)
def test_answer_match(completion, answer, reward):
    chat = [{"role": "assistant", "content": completion}]
    assert (
        answer_match(completions=[completion, chat], answer=[answer] * 2, prompts=None)
        == [reward] * 2
    )


def test_answer_match_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(answer_match, ["1/2"], ["0.5"]).result() == [1]


def test_endless_arithmetic_is_stopped_off_the_main_thread_too(monkeypatch):
    monkeypatch.setattr("fastgrpo.rewards.answers.numbers._MATH_TIMEOUT", 1)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(
            answer_match, [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{2^{-1}}"], ["0.5"] * 2
        ).result() == [0, 1]


# For each true answer, the completions that are right and those that are wrong. They are model-labelled.
CASES = [
    (
        "Paris",
        [
            "The capital of France is Paris.",
            r"\boxed{Paris}",
            r"$\boxed{\text{Paris}}$",
            "**Paris**",
            "Answer: paris",
            "Paris is the capital of France.",
            "It's Paris!",
            "I think it is Paris, which lies on the Seine.",
            "Sure! The answer is Paris.",
            "It is not Lyon, but Paris.",
            "It is not Lyon. It is Paris.",
            '"Paris"',
            "The capital is Paris. It is known for food or wine.",
            "It is Lyon. Wait, actually it is Paris.",
            "Well, Paris.",
            "The capital of France is **Paris**.",
            "The answer is:\n\nParis",
            "The capital is the city of Paris.",
        ],
        [
            "Lyon",
            "Paris or Lyon",
            "Either Lyon or Paris.",
            "Paris, Lyon, Rome",
            "Lyon, Paris",
            "Paris Lyon Rome",
            "Lyon Paris",
            "Paris and Lyon",
            "It is not Paris.",
            "Paris is not the capital.",
            "Is it Paris?",
            "Parisian",
            "The capital is Lyon, far from Paris.",
            "It is Paris. It is Lyon.",
            "Paris. Lyon.",
            "Lyon\nParis",
            "Paris/Lyon",
            "It is Paris. Or maybe Lyon.",
            "It is Paris, or perhaps Lyon.",
            r"\boxed{Lyon} or \boxed{Paris}",
            "It is Paris. Actually, it is Lyon.",
            "The answer is Paris. The answer is Lyon.",
            "- Lyon\n- Paris",
            "Many think it is Paris, but it is Lyon.",
            "The capital is Lyon. Paris is a large city.",
            "<answer>Lyon</answer><answer>Paris</answer>",
            "It could be Paris, but it could also be Lyon.",
        ],
    ),
    ("The Beatles", ["beatles", "It was recorded by the Beatles in 1969."], ["The Rolling Stones"]),
    ("Zürich", ["Zurich", "It is ZÜRICH."], ["Munich"]),
    ("St. Louis", ["It is St Louis.", "The answer is St. Louis."], ["Louis"]),
    ("York", ["York."], ["New York", "Yorkshire"]),
    (
        "Shakespeare",
        [
            "Shakespeare wrote Hamlet.",
            "It is by the English playwright Shakespeare, but few read it.",
        ],
        ["Shakespeare and Marlowe wrote it."],
    ),
    (
        "positive",
        ["The sentiment is positive.", "Sentiment: Positive"],
        ["positive negative", "not positive"],
    ),
    ("C++", ["It is C++."], ["It is C.", "C#"]),
    ("北京", ["北京。", "答案是北京。"], ["上海", "北京或上海"]),
    ("H2O", ["The formula is H2O."], ["H2O2", "2"]),
    ("Apollo 11", ["It was Apollo 11."], ["Apollo 13", "11 days"]),
    (
        "yes",
        ["Yes, it is.", "The answer is yes.", "There is no doubt: yes.", "True"],
        ["No.", "Yes and no.", "Yes. No."],
    ),
    (
        False,
        ["No", "That is false.", "No, it isn't."],
        ["True", "There is no way to tell", "true or false"],
    ),
    (
        "B",
        [
            "The answer is B.",
            "B",
            "(B)",
            "b",
            "B) Paris",
            "B. Paris",
            r"\boxed{B}",
            "Answer: **B**",
            "Option B is right.",
            "A dog is a mammal, so B.",
            "Not A, but B.",
            "A is wrong. B is correct.",
            "I think B.",
            "The answer is (B) Paris.",
        ],
        [
            "A",
            "A or B",
            "The answer is B or C.",
            "A, B, C, D",
            "Both B and C",
            "It is not B.",
            "Because",
            "Vitamin B12",
            "The answer is A. B is wrong.",
            "The answer is B. Or C.",
        ],
    ),
    ("A", ["The answer is A.", "A"], ["A dog is a mammal.", "A dog is a mammal, so B."]),
    (0.00001, ["0.00001", "1e-5", r"\boxed{10^{-5}}", r"$1 \times 10^{-5}$"], ["0.0001", "1", "0"]),
    (1e-8, ["It is 0.00000001."], ["0.00000002", "0"]),
    (1e21, ["1000000000000000000000"], ["1"]),
    (
        5.0,
        [
            "5",
            "five",
            "The answer is five.",
            "5.00",
            "It is 5, not 4.",
            "The answer is 5 because 2 + 3 is not 6.",
            r"\boxed{4}. Wait, that is wrong: \boxed{5}",
            r"First \boxed{2}, so the total is \boxed{5}.",
            "5 apples",
            "The answer is 5. Wait, let me check. Yes, that is right.",
            "5 is the largest of 1, 5 and 3.",
            "**5**",
            "The largest of 1, 5 or 3 is 5.",
            "x = 5",
            "In 2020, 5 people came.",
        ],
        [
            "4 or 5",
            "5 or 4",
            "The answer is 4 or 5.",
            "It is 4, or maybe 5.",
            "3, 4, 5",
            "3 4 5",
            "4\n5",
            "4 and 5",
            "between 4 and 5",
            r"\boxed{5} or 4",
            r"4 or \boxed{5}",
            r"\boxed{4} or \boxed{5}",
            r"\boxed{4, 5}",
            "It is not 5.",
            "It could be 4. It could be 5.",
            "It is 4. Or 5.",
            "The answer is 5. Actually, it is 4.",
            "four or five",
            "Which is the largest: 1, 3 or 5?",
            "-5",
            "The answer is 5, or possibly 4.",
            "twenty-five",
        ],
    ),
    (
        12,
        ["7 + 5 equals 12, which is the sum of 7 and 5."],
        ["It is 11, which is the number before 12."],
    ),
    ("0.5", ["1/2 or 0.5", "The answer is 1/2."], ["1/2 or 1/3"]),
    ("seven", ["7", "Seven."], ["8"]),
    ("50%", ["50%", "It is 50 percent."], ["5%"]),
    ("$5", ["5 dollars", "It costs $5.00."], ["€5", "$50"]),
    ("3 million", ["3,000,000", "About 3 million."], ["3 billion", "3"]),
    (
        "5 apples",
        ["5", "She has 5 apples.", "5 red apples", "five apples", "There are 5 in the basket."],
        ["6 apples", "5 oranges", "She has 5 oranges.", r"\boxed{5 \text{ oranges}}", "five pears"],
    ),
    ("2 tablets daily", ["2 tablets"], ["2 tablets hourly"]),
    ("Take 2 tablets daily", ["take 2 tablets daily."], ["Take 2 tablets hourly", "2"]),
    ("Ana is 30 years old.", ["Ana is 30 years old"], ["Bo is 30 years old.", "I am 30"]),
    ("Add 1.5 cups of flour", ["add 1.5 cups of flour"], ["Add 15 cups of flour", "1.5"]),
    ("It fell to -5 at night", ["It fell to -5 at night."], ["It fell to 5 at night"]),
    ("She sold 48 + 24.\nSo, she sold 72 clips in all.", ["72", "72 clips"], ["24", "72 pins"]),
    (
        "SELECT COUNT(*) FROM staff WHERE age > 30",
        ["```sql\nSELECT COUNT(*)\nFROM staff WHERE age > 30;\n```"],
        ["I am 30", "30", "SELECT COUNT(*) FROM staff WHERE age < 30"],
    ),
    ("SELECT name FROM staff", [], ["SELECT name FROM staff WHERE age > 30"]),
    (
        "def f(x):\n    if x:\n        x += 1\n    return 2",
        ["Here:\n```python\ndef f(x):\n    if x:\n        x += 1\n\n    return 2\n```"],
        ["2", "def f(x):\n    if x:\n        x += 1\n        return 2"],
    ),
    ("print(30)", ["print(30)"], ["30", "print 30"]),
    ("age > 30 and height < 2", [], ["2", "age < 30 and height > 2"]),
    (
        '{"name": "Ana", "qty": 3}',
        ['{"qty": 3.0, "name": "Ana"}', 'Sure:\n```json\n{"name":"Ana","qty":3}\n```'],
        ['{"name": "Bo", "qty": 3}', "3", '{"name": "Ana"}', '{"name": "Ana", "qty": "3"}'],
    ),
    ({"ok": True}, ['{"ok": true}', r'\boxed{{"ok": true}}'], ['{"ok": 1}', "true"]),
    ([{"a": 1}, {"a": 2}], ['[{"a": 1}, {"a": 2}]'], ['{"a": 1}']),
    (
        r"\frac{1}{2^{70}}",
        [r"\boxed{2^{-70}}", r"\boxed{\frac{1}{4^{35}}}"],
        [r"\boxed{\frac{1}{2^{71}}}", "0", "0.0"],
    ),
    ("(1/2^{70}, 1)", ["(2^{-70}, 1)"], ["(1/2^{71}, 1)"]),
    (r"\frac{1}{3}", ["0.333333"], ["0.33"]),
    (1e-40, ["1e-40", r"10^{-40}"], ["1e-41", "0"]),
    ("$204_5$", [r"\boxed{204_5}", r"\boxed{204_{5}}"], [r"\boxed{204_6}", "5", r"\boxed{203_5}"]),
    (
        r"$\{x|-2\leq x < 1\}$",
        [r"\boxed{\{x|-2\leq x < 1\}}", r"So \boxed{\left\{ x | -2 \leq x<1 \right\}}"],
        [r"\boxed{\{x|-3\leq x < 1\}}", "1", "-2"],
    ),
    ("6 and 8", ["6, 8", r"\boxed{8, 6}", "8 and 6"], ["6", "8", "6, 9", "6, 8, 9"]),
    (r"\pm 3", ["3, -3", "±3", "-3 and 3"], ["3", "-3", r"\pm 4"]),
    ("3, -3", [r"\boxed{\pm 3}"], [r"\boxed{\pm 2}"]),
    (r"1 \pm \sqrt{2}", [r"1 - \sqrt{2}, 1 + \sqrt{2}"], [r"1 + \sqrt{2}"]),
    (1000, ["1 000", "It is 1\u202f000."], ["1 100", "9e999 " * 600]),
    (100, ["100"], ["1 100", "99 100"]),
    ("4 (apples)", ["4"], ["4 pears"]),
    ("1e3", ["1000"], ["1"]),
    ("30°", ["30", "30°"], ["31°"]),
    ("0x5b993", ["It is 0x5B993."], ["0x4d0efa34", "0"]),
    ("0 3 0 1", ["The counts are 0 3 0 1."], ["0 0 0 0", "0", "1", "0 3 0 1 2"]),
    ('["fill C", "pour C"]', ['["fill C", "pour C"]'], ['["fill A", "pour C"]']),
    ("5 mW", ["5 mW"], ["5 MW"]),
    (
        72,
        [
            "\\boxed{72}\n\n#### Check\n72 - 24 = 48",
            "\\boxed{72}\n#### Step 2",
            "#### 72\n#### Check\nHalf of 48 is 24.",
            "#### 1. Add\n48 + 24 = 72",
            "\\boxed{70}\n#### 72",
        ],
        ["\\boxed{70}\n\n#### Check\nIt is near 72", "\\boxed{72}\n#### 70", "#### 72\nOr 70."],
    ),
    ("#### Working\n1 + 1\n#### Result\n\\boxed{2}\n#### Check\n3 - 1", ["2"], ["1"]),
    ("Lyon", ["It is by the Rhône.\n#### Lyon"], ["#### Lyon\nIt is Paris."]),
    (
        "x^2 + 2x + 1",
        [r"\boxed{(x+1)^2}", "The answer is (x+1)^2.", "So it is $x^2+2x+1$."],
        ["x^2 + 1", "1"],
    ),
    ("2x", ["x + x"], ["2", "2y"]),
    (r"\frac{\pi}{2}", [r"\pi/2"], [r"\pi"]),
    ("x = 1 or x = 2", ["x = 2 or x = 1"], ["x = 1"]),
    ("1, 2", [r"\boxed{1} and \boxed{2}", r"\boxed{2, 1}"], [r"\boxed{1}"]),
    ("1,-2", ["The answer is $1,-2$."], ["1"]),
    (r"\frac{1}{2}", ["It is 0.5."], ["It is 0.4 or 0.5."]),
    ("There are 72 clips in total.", ["72"], ["71"]),
    ("[1, 2]", ["[1, 2]", r"\boxed{[1,2]}"], ["1", "2"]),
    (r"90^\circ", ["90", r"\boxed{90^\circ}", "90 degrees"], ["45"]),
    (
        "2024-03-05",
        [
            "2024-03-05",
            "March 5, 2024",
            "It was on 5 March 2024.",
            "The answer is the 5th of March, 2024.",
            "2024/3/5",
            "The answer is Mar. 5, 2024.",
        ],
        [
            "2024-05-03",
            "May 3, 2024",
            "March 5, 2023",
            "2016",
            "March 5",
            "03/05/2024",
            "March 4 or March 5, 2024",
            "4 or 5 March 2024",
            "2024-03-04, 2024-03-05",
        ],
    ),
    (datetime.datetime(2024, 3, 25), ["25.03.2024", "03/25/2024"], ["2024-03-26"]),
    ("03/05/2024", ["3/5/2024"], ["05/03/2024"]),
    ("July 1969", ["In July 1969.", "20 July 1969"], ["June 1969", "1969"]),
    ("1:10", ["It is 1:10."], ["2:20"]),
    ("1.2.3", ["The version is 1.2.3."], ["1.2.4", "1.2.3.4", "123"]),
    (
        "5 km",
        [
            "5 km",
            "5km",
            "It is 5,000 metres long.",
            "5",
            r"\boxed{5 \text{ km}}",
            "5 kilometers",
            "5 km or 5000 m",
        ],
        ["5 m", "5 kg", "5000", "4 km or 5 km", "5 miles", "not 5 km", "It is 5 km. It is 6 km."],
    ),
    ("1.5 hours", ["90 minutes", "3/2 h"], ["1.5 minutes"]),
    ("100 °C", ["212 °F", "100 degrees Celsius"], ["100 °F"]),
    ("36 km/h", ["10 m/s", "36 kilometers per hour"], ["36 m/s"]),
    ("9.8 m/s^2", ["It is 9.8 m/s²."], ["9.8 m/s"]),
    (["NYC", "New York"], ["It is New York.", "nyc"], ["Boston", "New York or Boston"]),
    ('["NYC", "New York"]', ["NYC"], ["Boston"]),
    (np.array([3, 4]), ["3", "4"], ["7"]),
    (
        "4",
        ["<think>Is it 5?</think>4", "Is it 5? No.</think>It is 4."],
        [
            r"<think>It is \boxed{4}? no.</think> The answer is 5",
            r"<think>It is \boxed{4}",
            "<think>4</think>",
            r"[THINK]\boxed{4}[/THINK]5",
            "<reasoning>The answer is 4</reasoning>",
        ],
    ),
]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"), CASES, ids=[ascii(case[0]) for case in CASES]
)
def test_each_kind_of_answer(answer, right, wrong):
    texts = right + wrong
    rewards = dict(zip(texts, answer_match(texts, [answer] * len(texts)), strict=True))
    assert [text for text in texts if rewards[text] != (text in right)] == []


# Each has a place for some of two numbers and a word.
FORMS = [
    "{a}",
    "-{a}.{b}",
    "{a}/{b}",
    "{a}%",
    "${a}.{b}",
    "{a} {w}s",
    "{a} km",
    "{a}e-{b}",
    "{a}:{b}",
    "{w}",
    "{w} {a}",
    "The {w} is {a} or {b}.",
    "Give {a} {w}s to {b} people",
    "{w}({a}, {b})",
    "{w}_{a} >= {b}",
    "{a} and {b}",
    "({a}, {b}]",
    "{a}x^2 + {b}",
    "x = {a} or x = -{b}",
    r"\frac{{1}}{{{a}^{{{b}}}}}",
    r"${a}_{{{b}}}$",
    r"{a} \pm \sqrt{{{b}}}",
    r"{a}\pi + {b}i",
    r"\{{x | {a} \leq x < {b}\}}",
    r"\text{{{w}}}",
    r"\begin{{pmatrix}} {a} \\ {b} \end{{pmatrix}}",
    r"\unknown{{{a}}} \star {b}",
    "}} {a} {{ {w}",
    "20{a}-03-{b}",
    "v{a}.{b}.1",
    "# {a} ## {w}",
    "SELECT {w} FROM t WHERE n > {a} LIMIT {b}",
    "def {w}():\n    return {a} - {b}",
    '{{"name": "{w}", "sizes": [{a}, {b}]}}',
    "{w}@{a}.org",
    "{w}\n{a}\n{b}",
]


@pytest.mark.parametrize("form", FORMS, ids=ascii)
def test_any_answer_matches_itself_and_no_other(form):
    parts = {"a": 14, "b": 23, "w": "otter"}
    truth = form.format(**parts)
    marked = [truth, rf"\boxed{{{truth}}}", f"<answer>{truth}</answer>"]
    assert answer_match(marked, [truth] * 3) == [1] * 3
    others = {form.format(**parts | change) for change in ({"a": 15}, {"b": 22}, {"w": "heron"})}
    for other in others - {truth}:
        assert answer_match([other, rf"\boxed{{{other}}}"], [truth] * 2) == [0, 0], other


def test_a_large_exponent_is_not_written_out():
    assert len(numbers._in_decimals("9e999")) < 30


@pytest.mark.parametrize("empty", [None, "", " ", float("nan"), np.nan, [], [None], "[]"], ids=repr)
def test_an_empty_cell_gives_none(empty):
    assert answer_match(["nan"], [empty]) == [None]


def test_a_place_from_the_question_is_no_second_answer():
    prompts = ["What is the capital of France?", "Is it Paris or Lyon?"]
    assert answer_match(["Paris, France.", "Paris, Lyon."], ["Paris"] * 2, prompts=prompts) == [
        1,
        0,
    ]


def test_a_thought_that_the_prompt_opened_and_nobody_closed_is_no_answer():
    assert answer_match(["4", "5</think>4"], [4, 4], prompts=["2 + 2 = <think>\n"] * 2) == [0, 1]
    assert answer_match(
        [[{"role": "assistant", "content": "4"}]], [4], open_thoughts=["<think>"]
    ) == [0]


def test_only_the_models_last_message_counts():
    episode = [
        {"role": "assistant", "content": "zzz"},
        {"role": "tool", "name": "f", "content": "4"},
    ]
    assert answer_match([episode], [4]) == [0]
