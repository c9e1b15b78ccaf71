"""GRPO on SmolLM2-135M-Instruct beside TRL. The model is downloaded on first use.

Both sample at temperature 1 with no filter, train every weight in float32 with fused Adam, and use every core.
TRL's variants are the replies in a backward pass.
"""

import random
import statistics
import tempfile
import time
import zlib

from harness import Contender, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, GROUP_SIZE, REPLY_TOKENS, LR = 2, 65, 8, 32, 1e-6
WARM_UP, TIMED = 1, 2


def rows():
    """Prompts that differ from their first word, and call for long replies."""
    rng = random.Random(0)
    story = (
        "{} crates hold {} apples each, and {} of the apples are sold. How many apples are left? "
        "Please explain your reasoning step by step."
    )
    questions = (story.format(*rng.sample(range(10, 100), 3)) for _ in range(64))
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def reward(reply):
    """It all but never ties, so graftrl can leave out no group."""
    return zlib.crc32(reply.encode()) / 2**32


def steps_a_minute(ends, prompt_lengths, reply_lengths):
    assert set(prompt_lengths) == {PROMPT_TOKENS}, prompt_lengths
    assert statistics.fmean(reply_lengths) > 0.9 * REPLY_TOKENS, "Short replies would be less work."
    return 60 * TIMED / (ends[-1] - ends[WARM_UP - 1])


def ours(_):
    import graftrl

    ends = []
    with graftrl.make(
        "grpo",
        model=MODEL,
        data=rows(),
        reward_fn=lambda reply, row: reward(reply),
        held_out=0,
        prompts_per_step=PROMPTS,
        group_size=GROUP_SIZE,
        max_reply_tokens=REPLY_TOKENS,
        loss="dapo",  # TRL's default.
        lr=LR,
        steps=WARM_UP + TIMED,
        device="cpu",
        seed=0,
        quiet=True,
        callbacks=[lambda *_: ends.append(time.perf_counter())],
    ) as run:
        replies = [line["reply_tokens"] for line in run.train().history]
        return steps_a_minute(ends, [len(episode.prompt) for episode in run.collector.latest], replies)


def trl(replies_a_pass):
    import datasets
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    ends, asked, replies = [], [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            ends.append(time.perf_counter())

    def rewards(prompts, completions, completion_ids, **columns):
        asked.extend(prompts)
        replies.extend(map(len, completion_ids))
        return [reward(completion[0]["content"]) for completion in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=replies_a_pass,
            gradient_accumulation_steps=PROMPTS * GROUP_SIZE // replies_a_pass,
            num_generations=GROUP_SIZE,
            max_completion_length=REPLY_TOKENS,
            learning_rate=LR,
            beta=0.0,
            max_steps=WARM_UP + TIMED,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,  # On by default, and slower.
            model_init_kwargs={"dtype": "float32"},
            save_strategy="no",
            report_to="none",
            seed=0,
        )
        data = datasets.Dataset.from_list(rows())
        trainer = GRPOTrainer(MODEL, reward_funcs=rewards, args=config, train_dataset=data, callbacks=[Clock()])
        trainer.train()
    tokens = trainer.processing_class.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    return steps_a_minute(ends, list(map(len, tokens)), replies)


WORKLOADS = {
    "grpo": Workload(
        "SmolLM2-135M-Instruct, float32, 2 prompts of 65 tokens × 8 replies of up to 32, no KL",
        {"graftrl": Contender(ours, variants=(None,)), "TRL": Contender(trl, "trl", variants=(16, 4))},
        {("graftrl", "TRL"): 2.5},
        unit="steps a minute",
        memory_targets={("graftrl", "TRL"): 0.6},
    )
}
