"""Replay beside cpprb, on rows of 42 floats, and the same at a hundred times the size."""

import functools

from harness import Contender, Workload, calls_a_second

SIZES = {"obs": 17, "action": 6, "reward": 1, "next_obs": 17, "terminated": 1}
BATCH = 256
PIECE = 100_000


def rows(count):
    import numpy as np

    rng = np.random.default_rng(0)
    return {name: rng.random((count, size), np.float32) for name, size in SIZES.items()}


def ours(operation, capacity, threads):
    import torch

    from graftrl_replay import TensorReplay

    torch.set_num_threads(threads)
    settings = {"priority": {"sampler": "prioritized"}, "evict": {"max_age": 10**6, "max_uses": 1}}.get(operation, {})
    buffer = TensorReplay(capacity=capacity, batch_size=BATCH, seed=0, save_contents=False, **settings)
    piece = rows(PIECE)
    for _ in range(capacity // PIECE):
        buffer.extend(piece)
    row, priorities = {name: column[0] for name, column in piece.items()}, piece["reward"][:BATCH, 0]
    refill = {name: column[:BATCH] for name, column in piece.items()}

    def by_priority():
        [draw] = buffer.draw()
        buffer.read(draw)
        buffer.prioritize(draw, priorities)

    def use_up_and_refill():
        buffer.draw()
        buffer.evict()
        buffer.extend(refill)

    calls = {"add": lambda: buffer.add(row), "draw": buffer.sample, "priority": by_priority, "evict": use_up_and_refill}
    return calls_a_second(calls[operation])


def theirs(operation, _):
    import cpprb

    kind = cpprb.PrioritizedReplayBuffer if operation == "priority" else cpprb.ReplayBuffer
    buffer = kind(1_000_000, {name: {"shape": size} for name, size in SIZES.items()})
    piece = rows(PIECE)
    for _ in range(1_000_000 // PIECE):
        buffer.add(**piece)
    row, priorities = {name: column[0] for name, column in piece.items()}, piece["reward"][:BATCH, 0]
    calls = {
        "add": lambda: buffer.add(**row),
        "draw": lambda: buffer.sample(BATCH),
        "priority": lambda: buffer.update_priorities(buffer.sample(BATCH)["indexes"], priorities),
    }
    return calls_a_second(calls[operation])


def graftrl(operation, capacity=1_000_000):
    return Contender(functools.partial(ours, operation, capacity), variants=(1,))


OPERATIONS = ("add", "draw", "priority")
WORKLOADS = {
    "replay": Workload(
        "1M rows of 42 floats: add one; draw 256; draw 256 by priority and update them",
        {f"graftrl, {name}": graftrl(name) for name in OPERATIONS}
        | {f"cpprb, {name}": Contender(functools.partial(theirs, name), "sb", (1,)) for name in OPERATIONS},
        {(f"graftrl, {name}", f"cpprb, {name}"): 2 for name in OPERATIONS},
        unit="calls/s",
    ),
    "replay-scaling": Workload(
        "the same, and using up, evicting and replacing 256 rows, with 10M rows and with 100,000",
        {
            f"{name}, {label}": graftrl(name, capacity)
            for name in (*OPERATIONS, "evict")
            for label, capacity in (("10M", 10_000_000), ("100k", 100_000))
        },
        # A cost that grew with the size would give 0.01; cache misses alone leave more than this.
        {(f"{name}, 10M", f"{name}, 100k"): 0.4 for name in (*OPERATIONS, "evict")},
        unit="calls/s",
    ),
}
