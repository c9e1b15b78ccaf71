import pytest
import sympy
from sympy.parsing import sympy_parser

from graftrl import GraftError
from graftrl_text import SingleStepEnv, extractors, verifiers


@pytest.mark.parametrize(
    ("setting", "text", "answer"),
    [
        ("boxed", r"So \boxed{\dfrac{9}{7}}.", r"\dfrac{9}{7}"),
        ("boxed", r"\boxed{1} or rather \boxed{\{2\}}", r"\{2\}"),
        ("boxed", r"\boxed{\dfrac{9}{7}", None),
        ("boxed", r"\boxed{1}, no: \boxed{2", None),
        ("after:####", "#### 1\nNo.\n####\n 2 \nBye", "2"),
        ("after:A:", "Q: 1\nA: 18", "18"),
        ("after:####", "18", None),
        ("tag", "<answer>1</answer> <answer>x <answer> 2\n</answer> <answer>3", "2"),
        ("tag:move", "<move></move>", None),
        (r"regex:is (\w+)", "it is red, it is blue", "blue"),
        (r"regex:[A-D]\b", "A or C", "C"),
        ("last_number", "From 3 it fell to -$1,200.50.", "-$1,200.50"),
        ("last_number", "pages 10-12", "12"),
        ("last_number", "none", None),
        (["boxed", "last_number"], "7 or 8", "8"),
        ("auto", r"\boxed{4} in 5 steps", "4"),
    ],
)
def test_extractors(setting, text, answer):
    assert extractors.parse(setting)(text) == answer


def test_extractors_chain_and_can_take_the_first_match():
    extract = extractors.chain([extractors.tag(), extractors.boxed()], extractors.last_number())
    assert [extract(text) for text in (r"\boxed{x = 3} of 9", "<answer>4 cm</answer> 9", "9")] == ["3", "4", None]
    assert extractors.after("=", which="first")("x = 1\ny = 2") == "1"


@pytest.mark.parametrize("setting", ["boxd", "after", "regex:(", "whole:x", "boxed:third"])
def test_a_bad_extractor_is_refused(setting):
    with pytest.raises(GraftError):
        extractors.parse(setting)


@pytest.mark.parametrize("unit", ["\\boxed{", "<answer>", "1,", "1,000", "9", "####", "\\frac{1", " "])
def test_a_long_degenerate_reply_is_judged_wrong(unit):
    env = SingleStepEnv([{"question": "?", "answer": "7"}])
    env.reset()
    assert env.step(unit * 50_000)[0].reward == 0


@pytest.mark.parametrize(
    ("setting", "answer", "gold", "agree"),
    [
        ("exact", " New  York ", "New York", True),
        ("exact", "new york", "New York", False),
        ("exact", "[2, 1]", "[1, 2]", False),
        ("numeric", "$1,200.00 in all", "1200", True),
        ("numeric", "1/2", ".5", True),
        ("numeric", r"-\frac{1}{3}", "-0.33333333", True),
        ("numeric", "−5", "5", False),
        ("numeric", "10000001", "10000000", False),
        ("numeric", "2e-9", "1e-9", False),
        ("numeric", "17 or 18", "18", False),
        ("numeric", "1/0", "0", False),
        ("numeric", "[1, 2.0]", "[1,2]", True),
        ("numeric", "[2, 1]", "[1, 2]", False),
        ("numeric:0.01", "100.5", "100", True),
        ("auto", "3 + 4 is 7.", "7", True),
        ("auto", "7 is not 8", "7", False),
        ("auto", "paris.", "Paris", True),
        ("math", r"\frac{1}{2}", "0.5", True),
        ("math", "(x+1)^2", "x^2+2x+1", True),
        ("math", r"2\sqrt{2}", r"$\sqrt{8}$", True),
        ("math", r"\frac{9}{8}", r"\dfrac{9}{7}", False),
        ("math", "(2, 1)", "(1, 2)", False),
        ("math", "[3, 2, 1]", "[1, 2, 3]", False),
        ("math", "[1, 2, 3]", "[1, 2, 3]", True),
        ("math", "[3, 2, 1]", "$[1, 2, 3]$", False),
        ("math", "$18.00", "18", True),
        ("math", "$3 + 4.", "7", True),
        ("math", "1e3", "1,000", True),
        ("math", "17", "18", False),
        ("math", "0.333333", "1/3", True),
        ("math", "x\n+ 1", "1 + x", True),
        ("math", r"\{2, 1\}", r"\{1, 2\}", True),
    ],
)
def test_verifiers(setting, answer, gold, agree):
    assert verifiers.parse(setting)(answer, gold) is agree


@pytest.mark.parametrize("setting", verifiers.NAMED)
@pytest.mark.parametrize("frame", ["{}", "$ {} $", r"\text{{{}}}", r"\{{\text{{{}}}, 1\}}", r"\variable{{{}}}"])
def test_an_answer_is_never_run(setting, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not verifiers.parse(setting)(frame.format("open('ran','w')"), "7")
    assert not list(tmp_path.iterdir())


def test_not_even_a_numeral_reaches_eval(monkeypatch):
    verify, evaluated, evaluate = verifiers.math(), [], sympy_parser.eval_expr
    verify.warm_up()
    monkeypatch.setattr(
        sympy_parser, "eval_expr", lambda code, *names: evaluated.append(code) or evaluate(code, *names)
    )
    assert verify(r"\sqrt{97531^2} + 2.5E1 + 50\%", "97556.5")
    assert verify("-97,531", "0 - 97531")
    assert evaluated == []
    assert sympy.sympify("97531 + 1") == 97532  # Outside a comparison sympy is as it was, and the spy sees it.
    assert "97531" in evaluated[0]


def test_text_that_math_verify_gave_to_sympify_would_not_be_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("math_verify.verify", lambda *_, **__: sympy.sympify("open('ran', 'w')"))
    with pytest.raises(ValueError, match="open"):
        verifiers.math()("x", "7")
    assert not list(tmp_path.iterdir())


def test_bare_numbers_need_no_worker_and_a_repeated_answer_is_judged_once(monkeypatch):
    sent = []
    monkeypatch.setattr("graftrl_text.calls.Caller._in_worker", lambda _, pair: sent.append(pair) or True)
    env = SingleStepEnv([{"question": "?", "answer": "7"}], verifier="math")
    env.reset(4)
    assert [result.reward for result in env.step(["3 + 4", "8", "7.0", "3 + 4"])] == [1, 0, 1, 1]
    assert sent == [("3 + 4", "7")]


def test_the_math_verifier_is_stopped_on_an_answer_that_it_cannot_finish():
    with SingleStepEnv([{"question": "?", "answer": "7"}], verifier="math", timeout=1, workers=1) as env:
        env.reset(2)
        right, endless = env.step(["3 + 4", "9^{9^{9^{9}}}"])
    assert (right.reward, endless.info["status"]) == (1, "timeout")
