import asyncio
import contextlib
import json
import runpy
import statistics
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

import graftrl
import graftrl.testing
from graftrl import GraftError
from graftrl_text import CausalLM, MultiStepEnv, SingleStepEnv, extractors, verifiers
from graftrl_text.turns import Turns
from helpers import assert_same_state

EXAMPLES = Path(__file__).parents[3] / "examples"
LOSSES = ["grpo", "dapo", "gspo", "cispo", "sapo"]


def length(reply, row):
    return len(reply)


class Recall(MultiStepEnv):
    """Shows a digit in each of two turns. The first reply should be the first digit, and the second the second."""

    def begin(self):
        self.digits = self.rng.choices("0123", k=2)
        return self.digits[0]

    def respond(self, reply):
        right = reply == self.digits[self.steps - 1]
        return self.digits[1], {"correct": right / 2}, self.steps == 2


@pytest.mark.parametrize("loss", ["grpo", "cispo"])
def test_a_tiny_model_learns_a_single_step_task(grpo, tiny, loss):
    rows = [{"question": f"{i:02}{digit}", "answer": digit} for i in range(60) for digit in "0123"]
    sizes = {"prompts_per_step": 8, "group_size": 16, "max_reply_tokens": 1, "steps": 80}
    history = grpo(**tiny(), data=rows, loss=loss, lr=1e-3, **sizes).train().history
    assert history[0]["untrained_accuracy"] < 0.4
    assert history[-1]["trained_accuracy"] > 0.7


def test_a_tiny_model_learns_a_multi_step_task(grpo, tiny):
    sizes = {"prompts_per_step": 8, "group_size": 16, "max_reply_tokens": 1, "steps": 80}
    history = grpo(**tiny(), data=..., env=Recall, lr=1e-3, **sizes).train().history
    assert history[0]["untrained_accuracy"] < 0.4
    assert history[-1]["trained_accuracy"] > 0.7  # Learning one of the turns alone gives 0.625.


def test_sampled_tokens_are_kept_and_the_envs_carry_no_loss(grpo):
    algo = grpo(data=..., env=Recall, max_reply_tokens=2, prompts_per_step=1, group_size=2)
    tokenizer, script = algo.module.chat.tokenizer, iter(["a", "b", "b", "<end>"])

    def say_next(_, inputs, logits):
        return logits + 1000 * (torch.arange(len(tokenizer)) == tokenizer.convert_tokens_to_ids(next(script)))

    with algo.module.model.lm_head.register_forward_hook(say_next):
        rollout = algo.collector.collect(algo.module)
    batch = graftrl.tree.map(lambda column: column[:, 0], rollout)
    digit = algo.collector.latest[0].messages[2]["content"]
    tokens = ["a", "b", "<end>", "<user>", digit, "<end>", "<assistant>", "b", "<end>"]
    assert tokenizer.tokenize("ab") == ["ab"]
    assert tokenizer.convert_ids_to_tokens(batch["action"][0]) == tokens
    assert batch["sampled"][0].tolist() == [1, 1, 0, 0, 0, 0, 0, 1, 1]
    assert torch.equal(algo.module(batch)["log_prob"] != 0, batch["sampled"])


@pytest.mark.parametrize("env", [{"reward_fn": length}, {"data": ..., "env": Recall}])
def test_dropout_leaves_every_ratio_at_one_and_the_kl_at_zero(grpo, tiny, env):
    model = tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    (line,) = grpo(**model, **env, kl=0.1, steps=1).train().history
    assert line["ratio"] == pytest.approx(1, abs=1e-5)
    assert line["kl"] == 0


@pytest.mark.parametrize("start", ["model", "init_from"])
def test_the_reference_is_the_tuned_adapter_that_the_run_began_with(grpo, tmp_path, start):
    grpo(reward_fn=length, lora_rank=2, lr=0.05, out=tmp_path).train()
    tuned = {"model": tmp_path / "model"} if start == "model" else {"init_from": tmp_path, "lora_rank": 2}
    algo = grpo(reward_fn=length, kl=0.1, lr=0.05, **tuned)
    assert all(weight.any() for name, weight in algo.module.trained().items() if "lora_B" in name)
    first, *_, last = algo.train().history
    assert first["kl"] == 0
    assert last["kl"] > 1e-3


def gradients(algo):
    algo.train()
    return [parameter.grad for parameter in algo.module.parameters()]


@pytest.mark.parametrize("loss", LOSSES)
def test_the_step_is_the_same_in_micro_batches(grpo, loss):
    def step(tokens):
        algo = grpo(reward_fn=length, loss=loss, kl=0.1, held_out=0)
        torch.manual_seed(0)
        rollout = algo.prepare(algo.learner, algo.collector.collect(algo.module))
        algo.module.config = algo.module.config.model_copy(update={"micro_batch_tokens": tokens})
        batch = graftrl.tree.map(lambda column: column.flatten(0, 1), rollout)
        algo.learner.update(batch)
        return len(algo.learner.split(batch)), [parameter.grad for parameter in algo.module.parameters()]

    (one, whole), (many, pieces) = step(2048), step(12)
    assert one == 1 < many
    torch.testing.assert_close(whole, pieces)


def test_skipping_tied_groups_leaves_the_gradient_as_it_is(grpo):
    def some_tie(reply, row):
        return len(reply) * (row["answer"] % 2)

    # With a reference, whose gradient at the start is zero, every row is computed.
    skipping, full = (grpo(reward_fn=some_tie, steps=1, prompts_per_step=8, kl=kl) for kl in (0, 0.1))
    torch.testing.assert_close(gradients(skipping), gradients(full))
    assert 0 < skipping.history[0]["tied_groups"] < 1


def test_an_unscored_reply_has_no_weight(grpo):
    rewards = iter([1, None, 3])
    algo = grpo(reward_fn=lambda reply, row: next(rewards), prompts_per_step=1, group_size=3, scale_advantages=False)
    rollout = algo.prepare(algo.learner, algo.collector.collect(algo.module))
    assert rollout["advantage"].flatten().tolist() == [-1, 0, 1]
    assert rollout["weight"].flatten().tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("settings", "fresh"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"max_uses": 3}, [1, 0, 0, 1, 0, 0]),
        ({"max_uses": None, "max_age": 1}, [1, 0, 1, 0, 1, 0]),
        ({"steps_per_rollout": 3}, [1, 0, 0, 1, 0, 0]),
        ({"steps_per_rollout": 3, "max_age": 1}, [1, 0, 1, 0, 1, 0]),
        ({"steps_per_rollout": 3, "max_uses": None, "max_age": 2, "sampler": "prioritized"}, [1, 0, 0, 1, 0, 0]),
    ],
)
def test_reuse_and_staleness_are_settings(grpo, settings, fresh):
    history = grpo(reward_fn=length, steps=6, held_out=0, lr=0.01, **settings).train().history
    assert [line["steps"] for line in history] == [1, 2, 3, 4, 5, 6]
    assert ["episode_return" in line for line in history] == fresh
    # The ratio is against the version that sampled.
    assert [abs(line["ratio"] - 1) < 1e-5 for line in history] == fresh


@pytest.mark.parametrize("settings", [{"reward_fn": length}, {"data": ..., "env": Recall, "lora_rank": 2}])
def test_a_resumed_run_equals_an_unbroken_one(grpo, tmp_path, settings):
    common = {"kl": 0.1, "max_uses": 2, "steps": 5, "sample_every": 2, "eval_episodes": 8} | settings
    unbroken = grpo(out=tmp_path / "unbroken", **common).train()
    grpo(out=tmp_path / "broken", **common).train(until=3)
    with (tmp_path / "broken" / "samples.jsonl").open("a") as file:
        file.write('{"steps": 4, "source": "lost work"}\n')
    again = {name: value for name, value in settings.items() if callable(value)}
    resumed = graftrl.load(tmp_path / "broken", quiet=True, **again).train()
    assert_same_state(unbroken.state_dict(), resumed.state_dict())
    assert len({(tmp_path / name / "samples.jsonl").read_text() for name in ("unbroken", "broken")}) == 1


def test_a_resumed_run_may_change_its_sizes(grpo, tmp_path):
    grpo(out=tmp_path, steps=1, max_uses=2, lora_rank=2, lr=...).train()
    resumed = graftrl.load(tmp_path, quiet=True, steps=3, prompts_per_step=4, group_size=2).train()
    assert (resumed.steps, float(resumed.learner.config.lr)) == (3, pytest.approx(1e-4))


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_from_pretrained_loads_the_result(grpo, tmp_path, lora):
    algo = grpo(reward_fn=length, lr=0.02, system_prompt="1", out=tmp_path / "run", **lora).train()
    policy, tokens = graftrl.load_policy(tmp_path / "run"), torch.tensor([[4, 9, 10, 5]])
    merged = policy.save_pretrained(tmp_path / "merged", merge=True)
    assert (merged / "model.safetensors").exists()
    for folder in (tmp_path / "run" / "model", merged):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded(tokens).logits, algo.module.model(tokens).logits)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer("<system>1<end><user>12<end><assistant>", return_tensors="pt").input_ids
    theirs = tokenizer.decode(loaded.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :])
    assert policy.act("12") == policy.act([{"role": "user", "content": "12"}]) == theirs.removesuffix("<end>")
    assert policy.act(["345", "12"]) == [policy.act("345"), policy.act("12")]
    with pytest.raises(GraftError, match="never overwritten"):
        policy.save_pretrained(merged)
    assert all("lora" in name for name in graftrl.open_checkpoint(tmp_path / "run")["module"]) == bool(lora)


def test_held_out_questions_are_never_trained_on_whatever_the_seed_or_order(grpo):
    rows = [{"question": str(i % 50), "answer": 1} for i in range(100)]
    tasks = [grpo(data=rows[::order], seed=seed).collector.task for seed, order in ((0, 1), (1, -1))]
    held, held_again, trained = (
        [problem.row["question"] for problem in problems]
        for problems in (tasks[0].held_out, tasks[1].held_out, tasks[1].train)
    )
    assert held == held_again
    assert (len(held), len(trained), set(held) & set(trained)) == (5, 90, set())


def test_evaluation_counts_each_question_once_and_changes_nothing(grpo, notices):
    questions = [{"question": f"{i:02}", "answer": i % 2} for i in range(98, 102)]
    algo = grpo(eval_data=questions, extractor=lambda reply: "1")
    assert "2 of the 4 questions" in notices()[0]
    before = algo.state_dict()
    evaluation = algo.evaluate(deterministic=False)
    assert (evaluation.accuracy, evaluation.returns) == (0.5, [0, 1, 0, 1])
    assert_same_state(before, algo.state_dict())


def test_the_user_is_told_once_when_rewards_tie(grpo, notices):
    grpo(reward_fn=length, steps=8).train()
    assert notices() == []
    history = grpo(reward_fn=lambda reply, row: 0.35, steps=8).train().history
    assert ["all rewards tie" in notice for notice in notices()] == [True]
    assert {line["grad_norm"] for line in history} == {0}


def test_a_broken_reward_function_stops_the_run_and_leaves_its_folder_free(grpo, tmp_path):
    for held_out in (0, 5):
        with pytest.raises(GraftError, match="KeyError: 'anser'"):
            grpo(reward_fn=lambda reply, row: row["anser"], held_out=held_out, out=tmp_path).train()


def test_a_respond_that_fails_or_hangs_ends_its_episode_alone():
    class Tool(MultiStepEnv):
        def begin(self):
            self.total = 0
            return "?"

        def respond(self, reply):
            self.total += int(reply)
            time.sleep(1000 * (self.total > 9))
            return "?", self.total, False

    envs = [Tool() for _ in range(3)]
    for env in envs:
        env.reset()
    with contextlib.closing(Turns(Tool, timeout=0.5, workers=1)) as turns:
        first, second = turns(envs, ["1", "x", "10"]), turns(envs[:1], ["2"])
    assert [(result.reward, result.done, result.info.get("status")) for result in first + second] == [
        (1, False, None),
        (None, True, "error"),
        (None, True, "timeout"),
        (3, False, None),
    ]
    assert (envs[0].total, len(envs[0].history)) == (3, 5)


def test_async_episodes_run_side_by_side_and_one_that_times_out_has_no_weight(grpo, notices):
    meeting = asyncio.Barrier(3)

    class Tool(MultiStepEnv):
        async def respond(self, reply):
            if await meeting.wait() == 0 and self.steps == 2:
                await asyncio.sleep(1000)
            return "1", 1, self.steps == 2

    algo = grpo(env=Tool, timeout=0.3, prompts_per_step=1, group_size=3)
    rollout = algo.collector.collect(algo.module)
    assert sorted(zip(rollout["weight"].flatten(), rollout["reward"].flatten(), strict=True)) == [
        (0, 0),
        (1, 2),
        (1, 2),
    ]
    assert "stopped after 0.3 seconds" in notices()[0]


def test_grpo_passes_the_conformance_checks_that_apply(model_folder):
    rows = [{"question": str(i)} for i in range(9)]
    small = {"model": model_folder, "max_reply_tokens": 3, "prompts_per_step": 2, "group_size": 4, "held_out": 0}
    passed = graftrl.testing.check_algorithm("grpo", data=rows, reward_fn=length, skip=["capture"], **small)
    assert passed == ["seeding", "saving"]


def test_a_conversation_that_outgrows_the_model_is_truncated_and_reported(grpo, tiny, notices):
    class Endless(MultiStepEnv):
        def respond(self, reply):
            return "12345", len(reply), False

    algo = grpo(**tiny("gpt2", max_position_embeddings=24), env=Endless(), steps=1).train()
    assert "truncated at the model's 24 tokens" in notices()[0]
    assert 1 < statistics.fmean(len(episode.results) for episode in algo.collector.latest) < 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": [{"question": "1" * n, "answer": 1} for n in (1, 122, 2)]}, "row 2 is too long: its 125 tokens"),
        ({"data": ...}, "give `data`"),
        ({"data": "missing.jsonl"}, "Cannot read"),
        ({"data": [{"question": "1", "answer": 1}]}, "none to train on"),
        ({"model": ...}, "'module.model' is required"),
        ({"model": "./missing"}, "no such folder"),
        ({"env": "CartPole-v1"}, "does not name code"),
        ({"env": dict, "data": ...}, "must be a SingleStepEnv"),
        ({"env": Recall, "verifier": "exact"}, "no effect"),
        ({"env": lambda: SingleStepEnv([{"question": "1", "answer": 1}]), "data": ..., "timeout": 1}, "no effect"),
        ({"verifier": "numerc"}, "Did you mean 'numeric'"),
        ({"batch_size": 8}, "prompts_per_step"),
        ({"loss": "sapo", "clip_low": 0.1}, "no effect"),
        ({"lora_alpha": 4}, "needs lora_rank"),
        ({"gamma": 0.9}, "no effect"),
        ({"max_uses": None}, "for ever"),
        ({"held_out": 0, "eval_every": 1}, "none are held out"),
    ],
)
def test_mistakes_are_named(grpo, settings, message):
    with pytest.raises(GraftError, match=message):
        grpo(**settings)


def test_a_single_step_env_may_be_a_subclass_or_made_already(grpo):
    class Long(SingleStepEnv):
        def reward(self, reply, row):
            return 1 + len(reply)

    made = Long([{"question": str(i)} for i in range(9)], system_prompt="1")
    for algo in (grpo(env=Long, system_prompt="1"), grpo(env=made, data=...)):
        assert algo.train().history[-1]["episode_return"] > 1
        assert algo.module.spaces.extra == {"system_prompt": "1"}


def test_bundled_functions_need_no_trust_and_others_do(grpo, tmp_path):
    grpo(extractor=extractors.after("####"), verifier=verifiers.numeric(), out=tmp_path / "bundled", steps=1).train()
    assert graftrl.evaluate(tmp_path / "bundled").accuracy == 0
    (tmp_path / "mine.py").write_text("def yes(*_):\n    return True\n")
    grpo(verifier=f"{tmp_path}/mine.py:yes", extractor=lambda reply: "1", out=tmp_path / "own", steps=1).train()
    with pytest.raises(graftrl.references.UntrustedError):
        graftrl.evaluate(tmp_path / "own", extractor=lambda reply: "1")
    assert graftrl.evaluate(tmp_path / "own", extractor=lambda reply: "1", trust=True).accuracy == 1


def test_the_command_line(model_folder, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["graftrl", *arguments])
        with pytest.raises(SystemExit, match="0"):
            graftrl.cli.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    for name, numbers in (("questions", range(30)), ("test", range(30, 42))):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"question": i, "answer": "#### 1"}) for i in numbers))
    files = ["--data", "questions.jsonl", "--eval-data", "test.jsonl"]
    run("train", "grpo", *files, f"model={model_folder}", "max_reply_tokens=3", "--steps", "2", "--out", "run")
    monkeypatch.chdir("run")
    run("resume", ".", "--steps", "3")
    last = json.loads(Path("metrics.jsonl").read_text().splitlines()[-1])
    summary = json.loads(run("eval", ".", "--json"))
    assert (last["steps"], summary["episodes"], summary["accuracy"]) == (3, 12, last["trained_accuracy"])
    assert run("eval", ".").startswith(f"Accuracy {summary['accuracy']:.1%}")
    samples = list(map(json.loads, Path("samples.jsonl").read_text().splitlines()))
    assert list(dict.fromkeys(sample["source"] for sample in samples)) == ["untrained", "training", "trained"]
    assert [message["role"] for message in samples[0]["messages"]] == ["user", "assistant"]
    run("save-pretrained", ".", "--out", "../saved")
    assert CausalLM(model=tmp_path / "saved").shares_prompts


@pytest.mark.parametrize(("name", "env"), [("tic_tac_toe", "TicTacToe"), ("calculator", "Calculator")])
def test_the_multi_step_examples_can_be_trained_on(grpo, tiny, name, env):
    file = EXAMPLES / f"{name}.py"
    data = f"{file}:questions" if name == "calculator" else ...
    sizes = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_reply_tokens": 2, "eval_episodes": 1}
    algo = grpo(**tiny(max_position_embeddings=1024), env=f"{file}:{env}", data=data, kl=0.1, **sizes)
    assert algo.train().history[0]["ratio"] == pytest.approx(1, abs=1e-5)
    assert all(len(episode.results) > 2 for episode in algo.collector.latest)


def test_the_single_step_example_runs_on_any_model(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", f"model={model_folder}", "steps=1", "held_out=4"])
    runpy.run_path(str(EXAMPLES / "grpo_largest_number.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("Held-out accuracy: 0% before")
