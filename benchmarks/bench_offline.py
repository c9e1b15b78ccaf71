"""An epoch of REINFORCE over a Parquet log of 20 million rows, beside a plain PyTorch `DataLoader` loop.

graftrl is timed from opening the file to the end of the epoch. The loop, which takes minutes, is timed over a part
of its epoch, with the rows already in memory as tensors. `python benchmarks/bench_offline.py` runs graftrl alone,
with a holdout and its evaluation, and prints the peak memory.

`log-reading` times each format from opening the file to the first rollout. The bare read that stands beside it
checks, encodes and shuffles nothing, so it is a ceiling and has no target.
"""

import functools
import resource
import sys
import time
from pathlib import Path

from harness import Contender, Workload, per_second, steady_rate

ROWS, ACTIONS, BATCH = 20_000_000, 20, 256
NUMBERS = [f"x{i}" for i in range(8)]
CATEGORIES = {"country": 50, "device": 5}
MEMORY_LIMIT = 2e9
LOGS = Path(__file__).resolve().parent.parent / ".peers"
USUAL_ROWS = {"csv": 100_000, "jsonl": 30_000, "parquet": 200_000}
SIZES = {"usual": 1, "10×": 10}


def some_rows(rng, count):
    import numpy as np
    import pyarrow as pa

    numbers = {name: rng.standard_normal(count, np.float32) for name in NUMBERS}
    codes = {name: rng.integers(size, size=count) for name, size in CATEGORIES.items()}
    action = rng.integers(ACTIONS, size=count)
    chance = 0.01 + 0.04 * (action == codes["country"] % ACTIONS) + 0.02 * (action % 2 == (numbers["x0"] > 0))
    labels = {name: pa.array([f"{name}-{i}" for i in range(CATEGORIES[name])]).take(codes[name]) for name in codes}
    outcome = {"action": action, "reward": rng.random(count) < chance, "propensity": np.full(count, 1 / ACTIONS)}
    return pa.table(numbers | labels | outcome)


def log_file(rows=ROWS, form="parquet"):
    """It is written on first use."""
    path = LOGS / f"log-{rows}.{form}"
    if not path.exists():
        import numpy as np
        import polars
        import pyarrow.parquet as pq

        LOGS.mkdir(exist_ok=True)
        rng, scratch = np.random.default_rng(0), path.with_suffix(".unfinished")
        if form == "parquet":
            with pq.ParquetWriter(scratch, some_rows(rng, 1).schema) as writer:
                for start in range(0, rows, 1_000_000):
                    writer.write_table(some_rows(rng, min(rows - start, 1_000_000)))
        else:
            frame = polars.from_arrow(some_rows(rng, rows))
            (frame.write_csv if form == "csv" else frame.write_ndjson)(scratch)
        scratch.rename(path)
    return path


def make(log, **settings):
    import graftrl

    columns = {"propensity": "propensity", "features": [*NUMBERS, *CATEGORIES]}
    return graftrl.make("reinforce", data=log, epochs=1, batch_size=BATCH, seed=0, quiet=True, **columns, **settings)


def ours(threads):
    log = log_file()
    began = time.perf_counter()
    with make(log, holdout=0, threads=threads) as run:
        return run.train().steps / (time.perf_counter() - began)


def data_loader(threads):
    """The same network, loss, batch size and optimiser."""
    import numpy as np
    import pyarrow.parquet as pq
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(threads)
    table = pq.read_table(log_file(), read_dictionary=list(CATEGORIES)).unify_dictionaries()
    numbers = torch.from_numpy(np.stack([table[name].to_numpy() for name in NUMBERS], 1))
    starts = np.cumsum([0, *CATEGORIES.values()])
    codes = np.stack([table[name].combine_chunks().indices.to_numpy() for name in CATEGORIES], 1) + starts[:-1]
    action, reward, propensity = (torch.tensor(table[name].to_numpy()) for name in ("action", "reward", "propensity"))
    reward = reward.float()
    rows = TensorDataset(
        numbers, torch.from_numpy(codes), action, (reward - reward.mean()) / reward.std(), propensity.float()
    )
    layers = nn.ModuleList([nn.Linear(len(NUMBERS), 64), nn.Embedding(starts[-1], 64), nn.Linear(64, ACTIONS)])
    first, embedding, last = layers
    optimizer = torch.optim.Adam(layers.parameters(), 3e-3, fused=True)
    batches, seen = iter(DataLoader(rows, BATCH, shuffle=True)), 0

    def train_until(count):
        nonlocal seen
        while seen < count:
            numbers, codes, action, advantage, propensity = next(batches)
            chances = last((first(numbers) + embedding(codes).sum(1)).relu()).softmax(-1)
            optimizer.zero_grad()
            (-advantage * chances.gather(1, action[:, None])[:, 0] / propensity).mean().backward()
            optimizer.step()
            seen += len(action)
        return seen

    return steady_rate(train_until, 20_000, 400_000)


def first_rollout(log):
    with make(log, accelerate="off") as run:
        run.collector.collect(run.module)


def bare_read(log):
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    pyarrow.set_cpu_count(1)
    readers = {".csv": pyarrow.csv.read_csv, ".jsonl": pyarrow.json.read_json, ".parquet": pyarrow.parquet.read_table}
    readers[log.suffix](log)


def reading(read, form, times):
    def measure(rows):
        read(log_file(100, form))  # For the imports.
        return per_second(rows, functools.partial(read, log_file(rows, form)))

    return Contender(measure, variants=(USUAL_ROWS[form] * times,))


WORKLOADS = {
    "log-epoch": Workload(
        f"REINFORCE on {ROWS:,} shuffled rows of 8 numbers and 2 categories, {ACTIONS} actions, batches of {BATCH}",
        {"graftrl": Contender(ours, variants=(1,)), "DataLoader": Contender(data_loader)},
        {("graftrl", "DataLoader"): 3},
        unit="rows/s",
    ),
    "log-reading": Workload(
        "from opening such a log to the first rollout, on one thread; the variant is the number of rows",
        {f"{form}, {size}": reading(first_rollout, form, SIZES[size]) for form in USUAL_ROWS for size in SIZES}
        | {f"pyarrow, {form}, 10×": reading(bare_read, form, SIZES["10×"]) for form in USUAL_ROWS},
        {(f"{form}, 10×", f"{form}, usual"): 0.8 for form in USUAL_ROWS},
        unit="rows/s",
    ),
}

if __name__ == "__main__":
    with make(log_file()) as run:
        print(run.train().evaluate())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Trained on {run.steps:,} rows. Peak memory {peak / 1e9:.2f} GB, of {MEMORY_LIMIT / 1e9:g} allowed.")
    sys.exit(peak >= MEMORY_LIMIT)
