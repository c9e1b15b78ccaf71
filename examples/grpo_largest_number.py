"""GRPO on SmolLM2-135M-Instruct: name the largest of three numbers, within ten tokens.

Run it as `python examples/grpo_largest_number.py [name=value ...]`. It downloads the model.
"""

import itertools
import random
import sys

import graftrl

SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "system_prompt": "Answer with one number.",
    "max_reply_tokens": 10,
    "prompts_per_step": 6,
    "group_size": 8,
    "lr": 2e-5,
    "steps": 20,
    "held_out": 100,
    "seed": 0,
}


def questions():
    """No three numbers come twice, in any order, so the held-out questions are all new."""
    rng = random.Random(0)
    distinct = rng.sample(list(itertools.combinations(range(10, 100), 3)), 1000)
    triples = [rng.sample(triple, 3) for triple in distinct]
    return [{"question": f"Which is the largest: {a}, {b} or {c}?", "answer": max(a, b, c)} for a, b, c in triples]


if __name__ == "__main__":
    with graftrl.make("grpo", data=questions, **SETTINGS | graftrl.cli.settings_of(sys.argv[1:])) as algo:
        first, last = algo.train().history[0], algo.history[-1]
    print(f"Held-out accuracy: {first['untrained_accuracy']:.0%} before, {last['trained_accuracy']:.0%} after")
