"""GRPO on SmolLM2-135M-Instruct beside TRL. The model is downloaded on first use.

`python benchmarks/run.py grpo` compares speed. `python benchmarks/bench_grpo.py` runs each once, and compares
their greatest resident memory too.
"""

import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib

from harness import ENVIRONMENTS, Contender, Workload

ENVIRONMENTS["trl"] = ["trl==1.21.0"]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, REPLY_TOKENS, LR = 2, 8, 32, 1e-6
WARM_UP, TIMED = 1, 2
MEMORY_TARGET = 0.6


def prompts():
    """65 tokens each, under the model's chat template."""
    rng = random.Random(0)
    story = "{} crates hold {} apples each, and {} of the apples are sold. How many apples are left? Explain why."
    return [[{"role": "user", "content": story.format(*rng.sample(range(10, 100), 3))}] for _ in range(64)]


def reward(reply):
    """It all but never ties, so every reply is trained on."""
    return zlib.crc32(reply.encode()) / 2**32


def report(ends, tokens):
    """Steps a minute after the warm-up. The rest is printed for `main`."""
    print("PEAK", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, "TOKENS", statistics.fmean(tokens))
    return 60 * TIMED / (ends[-1] - ends[WARM_UP - 1])


def ours(threads):
    import graftrl

    ends = []
    with graftrl.make(
        "grpo",
        model=MODEL,
        data=[{"prompt": prompt} for prompt in prompts()],
        reward_fn=lambda reply, row: reward(reply),
        held_out=0,
        prompts_per_step=PROMPTS,
        group_size=GROUP_SIZE,
        max_reply_tokens=REPLY_TOKENS,
        lr=LR,
        steps=WARM_UP + TIMED,
        threads=threads,
        device="cpu",
        seed=0,
        quiet=True,
        callbacks=[lambda *_: ends.append(time.perf_counter())],
    ) as run:
        return report(ends, [line["reply_tokens"] for line in run.train().history])


def trl(threads):
    import datasets
    import torch
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    torch.set_num_threads(threads)
    ends, tokens = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            ends.append(time.perf_counter())

    def rewards(completions, completion_ids, **columns):
        tokens.extend(map(len, completion_ids))
        return [reward(completion[0]["content"]) for completion in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=PROMPTS * GROUP_SIZE,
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
        rows = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts()])
        GRPOTrainer(MODEL, reward_funcs=rewards, args=config, train_dataset=rows, callbacks=[Clock()]).train()
    return report(ends, tokens)


WORKLOADS = {
    "grpo": Workload(
        "SmolLM2-135M-Instruct, float32, 2 prompts of 65 tokens × 8 replies of up to 32, no KL",
        {"graftrl": Contender(ours, variants=(2,)), "TRL": Contender(trl, "trl", variants=(2,))},
        {("graftrl", "TRL"): 2.5},
        unit="steps/min",
    )
}


def main():
    import run

    peaks = {}
    for name, contender in WORKLOADS["grpo"].contenders.items():
        command = [run.python_for(contender), run.__file__, "--measure", name, "0", "grpo"]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        peaks[name], tokens, rate = (
            float(re.search(rf"{key} (\S+)", printed)[1]) for key in ("PEAK", "TOKENS", "RATE")
        )
        print(f"{name:<10}{60 / rate:6.2f} s a step {peaks[name]:6.2f} GB {tokens:6.1f} tokens a reply", flush=True)
    share = peaks["graftrl"] / peaks["TRL"]
    print(f"Memory: {share:.0%} of TRL's   target {MEMORY_TARGET:.0%}: {'met' if share <= MEMORY_TARGET else 'MISSED'}")
    sys.exit(share > MEMORY_TARGET)


if __name__ == "__main__":
    main()
