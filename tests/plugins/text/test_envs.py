import asyncio
import collections
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import datasets
import psutil
import pytest
import torch

from graftrl import GraftError
from graftrl_text import Dataset, MultiStepEnv, SingleStepEnv, batched, extractors, verifiers

EXAMPLES = Path(__file__).parents[3] / "examples"
ROWS = [{"question": "2 + 2, please?", "answer": "Add them.\n#### 4"}, {"question": "Größe?", "answer": "1,200"}]
ONE = [{"question": "?", "answer": "4", "level": 3}]


def results_of(replies, **options):
    with SingleStepEnv(ONE, **options) as env:
        env.reset(len(replies))
        return env.step(replies)


def outcomes(replies, **options):
    return [(result.reward, result.info["status"]) for result in results_of(replies, **options)]


class Indexed(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return ROWS[index % 2]


FILES = {
    "rows.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "rows.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"data": ROWS}),
    "rows.csv": '\ufeffquestion,answer\n"2 + 2, please?","Add them.\n#### 4"\nGröße?,"1,200"\n',
    "titled.csv": 'Homework\n\nQuestion;Answer\n2 + 2, please?;"Add them.\n#### 4"\n;\nGröße?;1,200\n',
}


@pytest.mark.parametrize("source", [*FILES, ROWS, Indexed(), datasets.Dataset.from_list(ROWS), lambda: iter(ROWS)])
def test_every_source_gives_the_same_problems(source, tmp_path):
    if isinstance(source, str):
        (tmp_path / source).write_text(FILES[source], "utf-8")
        source = tmp_path / source
    found = [(problem.messages[0]["content"], problem.answer) for problem in Dataset(source)]
    assert found == [("2 + 2, please?", "4"), ("Größe?", "1,200")]


def test_columns_system_prompts_and_chat_messages():
    system, user = {"role": "system", "content": "Own."}, {"role": "user", "content": "Hi"}
    rows = [
        {"q": "Hi", "a": 0},
        {"q": [system, user], "a": "A: 1"},
        {"q": [user, {"role": "assistant", "content": "A: 2"}]},
    ]
    options = {"question_column": "q", "answer_column": "a", "answer_extractor": ["after:A:", "whole"]}
    problems = list(Dataset(rows, system_prompt="Ours.", **options))
    ours = {"role": "system", "content": "Ours."}
    assert [problem.messages for problem in problems] == [[ours, user], [system, user], [ours, user]]
    assert [problem.answer for problem in problems] == ["0", "1", "2"]


@pytest.mark.parametrize("bad", ['{"question": "?"}', '{"answer": 1}', "[1]", '{"question": [1], "answer": 1}', "{"])
def test_a_bad_row_is_named_or_counted(bad, tmp_path, notices):
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{json.dumps(ROWS[0])}\n\n{bad}\n")
    with pytest.raises(GraftError, match="line 3 of"):
        SingleStepEnv(path)
    dataset = SingleStepEnv(path, strict=False).dataset
    assert (len(dataset), dataset.skipped) == (1, 1)
    assert "Skipped 1 bad rows of 2" in notices()[0]
    with pytest.raises(GraftError, match="at least 2"):
        SingleStepEnv(path, strict=False, min_rows=2)


def test_a_comma_that_is_not_quoted_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\nHow many?,1,200\n")
    with pytest.raises(GraftError, match=r"line 2 .* more cells"):
        Dataset(tmp_path / "rows.csv")


@pytest.mark.parametrize("answer", ["0,125", "-3,25", "1 200", "12.345,500"])
def test_a_spreadsheets_decimal_comma_is_refused_where_a_verifier_would_misread_it(answer, tmp_path):
    (tmp_path / "rows.csv").write_text(f"question;Answer\nList?;1, 2\nHow much?;{answer}\n")
    with pytest.raises(GraftError, match=r"line 3 .* one number or several"):
        SingleStepEnv(tmp_path / "rows.csv")
    assert Dataset(tmp_path / "rows.csv")[1].answer == answer


def test_sampling_is_seeded_and_even():
    def asked(seed):
        env = SingleStepEnv([{"question": str(i), "answer": i} for i in range(7)], seed=seed)
        return [observation.question for _ in range(7) for observation in env.reset(3)]

    assert asked(0) == asked(0) != asked(1)
    assert set(collections.Counter(asked(0)).values()) == {3}


def test_questions_are_answered_together_or_by_index():
    env = SingleStepEnv(ONE, extractor=extractors.after("####"), verifier=verifiers.numeric())
    with pytest.raises(GraftError, match="reset"):
        env.step(["#### 4"])
    env.reset(batch_size=3)
    (right,) = env.step({1: "#### 4.0"})
    assert (right.reward, right.info["answer"], right.info["status"], right.done) == (1, "4.0", "success", True)
    for replies, message in [({1: ""}, "has been answered"), ({3: ""}, "not asked"), ([""], "1 replies to 2")]:
        with pytest.raises(GraftError, match=message):
            env.step(replies)
    assert [result.reward for result in env.step(["#### 5", "4"])] == [0, 0]


def test_named_parts_add_to_the_verdict():
    (result,) = results_of(["4"], verifier="exact", reward_fn=lambda reply, row: {"custom": 5, "absent": None})
    assert (result.reward, result.info["rewards"]) == (6, {"correct": 1, "custom": 5})


async def level_later(reply, row):
    await asyncio.sleep(0)
    return row["level"] if reply else None


@batched
async def levels(replies, rows):
    return [await level_later(reply, row) for reply, row in zip(replies, rows, strict=True)]


@pytest.mark.parametrize(
    "reward_fn",
    [lambda reply, row: row["level"] if reply else None, level_later, lambda *both: level_later(*both), levels],
)
def test_a_reward_function_sees_the_row_and_may_leave_a_reply_unscored(reward_fn):
    assert outcomes(["x", ""], reward_fn=reward_fn) == [(3, "scored"), (None, "unscored")]


def test_a_subclass_or_a_file_needs_no_answers(tmp_path):
    class Brief(SingleStepEnv):
        def reward(self, reply, row):
            return -len(reply)

    (tmp_path / "mine.py").write_text("def brief(reply, row):\n    return -len(reply)\n")
    rows = [{"prompt": "Be brief."}]
    for env in (Brief(rows, timeout=60), SingleStepEnv(rows, reward_fn=f"{tmp_path}/mine.py:brief")):
        env.reset()
        assert env.step("abc")[0].reward == -3


def test_an_error_touches_its_row_alone():
    rewards = {"good": 2, "nan": float("nan"), "text": "1"}
    found = outcomes(["missing", "good", "nan", "text"], reward_fn=lambda reply, row: rewards[reply])
    assert found == [(None, "error"), (2, "scored"), (None, "error"), (None, "error")]
    found = outcomes(["x", "4", "5"], verifier=lambda answer, gold: int(answer) == int(gold))
    assert found == [(None, "error"), (1, "success"), (0, "failure")]


def test_an_error_says_where_it_came_up():
    (result,) = results_of(["x"], reward_fn=lambda reply, row: json.loads(reply))
    assert result.info["error"].endswith(f"(test_envs.py, line {sys._getframe().f_lineno - 1})")


def test_an_async_function_that_exits_touches_its_row_alone():
    async def leave(reply, row):
        return 1 if reply else sys.exit(1)

    assert outcomes(["", "x"], reward_fn=leave) == [(None, "error"), (1, "scored")]


def test_a_timeout_ends_the_process_and_a_crash_touches_one_row(tmp_path):
    def verifier(answer, gold):
        if answer == "crash":
            os._exit(1)
        if answer == "exit":
            sys.exit(1)
        if answer == "hang":
            (tmp_path / "pid").write_text(str(os.getpid()))
            sum(range(10**15))  # No signal gets into this.
        return answer == gold

    found = outcomes(["hang", "4", "crash", "exit", "5"], verifier=verifier, timeout=1)
    assert found == [(None, "timeout"), (1, "success"), (None, "error"), (None, "error"), (0, "failure")]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_plain_functions_run_side_by_side(tmp_path):
    def meet(reply, row):
        (tmp_path / reply).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return 1

    assert outcomes(["a", "b"], reward_fn=meet, workers=2, timeout=60) == [(1, "scored")] * 2


def test_async_functions_run_side_by_side_and_are_cancelled_even_inside_a_running_loop():
    meeting, ended = asyncio.Barrier(3), []

    async def meet(reply, row):
        try:
            await meeting.wait()
            await asyncio.sleep(float(reply))
            return 1
        finally:
            ended.append(reply)

    async def notebook():
        return outcomes(["0", "1000", "0"], reward_fn=meet, timeout=0.5)

    assert asyncio.run(notebook()) == [(1, "scored"), (None, "timeout"), (1, "scored")]
    assert "1000" in ended


def test_the_envs_and_the_command_line_import_no_torch():
    script = (
        "import sys, graftrl.cli, graftrl_text as text; graftrl.cli.registry(); text.MultiStepEnv\n"
        "env = text.SingleStepEnv([{'question': '?', 'answer': 1}], verifier=text.verifiers.numeric())\n"
        "env.reset(); print(env.step('1')[0].reward, {'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1.0 set()\n"


def test_an_async_respond_is_stepped_with_or_without_a_loop():
    class Echo(MultiStepEnv):
        def begin(self):
            return "Speak."

        async def respond(self, reply):
            await asyncio.sleep(0)
            return reply, len(reply), False

    env = Echo(max_steps=2)
    env.reset()
    first, second = env.step("a"), asyncio.run(env.step_async("bc"))
    assert (first.reward, first.done, second.observation.question, second.truncated) == (1, False, "bc", True)


@pytest.fixture(scope="module")
def game():
    return runpy.run_path(str(EXAMPLES / "tic_tac_toe.py"))


def final_result(game, opponent, seed, choose):
    env = game["TicTacToe"](opponent)
    env.reset(seed)
    while not (result := env.step(choose(env))).done:
        pass
    with pytest.raises(GraftError, match="reset"):
        env.step("1")
    return result


def test_tic_tac_toe_pays_for_wins_and_draws(game):
    def best(env):
        return max(game["free"](env.board), key=lambda cell: game["value"](env.board.replace(cell, "X"), "X"))

    def rewards(opponent, choose):
        return {final_result(game, opponent, seed, choose).reward for seed in range(50)}

    assert rewards("minimax", best) == {0.5}
    assert {1} <= rewards("random", best) <= {0.5, 1}
    assert rewards("minimax", lambda env: env.rng.choice(game["free"](env.board))) == {0, 0.5}


def test_illegal_moves_end_in_truncation_which_is_no_draw(game):
    result = final_result(game, "random", 0, lambda env: "5")
    assert (result.reward, result.terminated, result.truncated) == (0, False, True)
    assert [message["role"] for message in result.observation.messages].count("assistant") == 7


@pytest.mark.parametrize(("name", "reward"), [("tic_tac_toe", 0.0), ("calculator", 1.0)])
def test_the_examples_play_an_episode(name, reward, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith(f"Reward {reward}\n")


def test_the_calculator_does_arithmetic_alone():
    calculate = runpy.run_path(str(EXAMPLES / "calculator.py"))["calculate"]
    assert calculate("-(2 + 3) * 4 / 8") == "-2.5"
    for expression in ("print(1)", "9 ** 9 ** 9", "1 / 0", "'a' * 9", "(" * 199, "1+" * 500 + "1", "\0"):
        assert "cannot" in calculate(expression)
