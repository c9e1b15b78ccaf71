"""Runs named workloads beside their peers, and prints the ratios: `python benchmarks/run.py ppo-cartpole`.

Each contender is first run in each of its variants (threads, workers). The contenders then take turns,
each in its best variant, until all have three runs; the median counts. The exit status is 1 on a miss.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import ENVIRONMENTS, Contender, Workload

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".peers"
RUNS = 3


class Run(NamedTuple):
    rate: float
    peak_bytes: float


def workloads() -> dict[str, Workload]:
    modules = [importlib.import_module(path.stem) for path in sorted(HERE.glob("bench_*.py"))]
    return {name: workload for module in modules for name, workload in module.WORKLOADS.items()}


def python_for(contender: Contender) -> str:
    if contender.environment is None:
        return sys.executable
    folder, requirements = PEERS / contender.environment, ENVIRONMENTS[contender.environment]
    python, record = folder / "bin" / "python", folder / "installed.json"
    if not record.exists() or json.loads(record.read_text()) != requirements:
        print(f"Installing {', '.join(requirements)} into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-qr", HERE.parent / "constraints.txt", *requirements], check=True
        )
        record.write_text(json.dumps(requirements))
    return str(python)


def measure(workload: str, name: str, contender: Contender, variant: int) -> Run:
    command = [python_for(contender), __file__, "--measure", name, str(variant), workload]
    with tempfile.TemporaryDirectory() as home:
        # Left to itself, Ray probes a public address, reports usage, and asks which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        local = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment = {"XDG_CACHE_HOME": str(Path.home() / ".cache")} | os.environ | local
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed on {workload}:\n{done.stderr}")
    return Run(*map(float, done.stdout.rpartition("RATE ")[2].split()[:2]))


def compare(title: str, workload: Workload) -> bool:
    print(f"\n{title}: {workload.description}", flush=True)
    best, results = {}, {}
    for name, contender in workload.contenders.items():
        tried = [measure(title, name, contender, variant) for variant in range(len(contender.variants))]
        best[name], results[name] = tried.index(max(tried)), [max(tried)]
    for _ in range(RUNS - 1):
        for name, contender in workload.contenders.items():
            results[name].append(measure(title, name, contender, best[name]))
    rates = {name: [run.rate for run in runs] for name, runs in results.items()}
    medians = {name: statistics.median(runs) for name, runs in rates.items()}
    for name, runs in rates.items():
        digits = 0 if medians[name] > 100 else 2
        each = ", ".join(f"{rate:,.{digits}f}" for rate in runs)
        variant = workload.contenders[name].variants[best[name]]
        print(f"  {name:<26}{medians[name]:>10,.{digits}f} {workload.unit}   (variant {variant}; runs {each})")
    met = True
    for (ours, theirs), target in workload.targets.items():
        ratio = medians[ours] / medians[theirs]
        met &= ratio >= target
        print(f"  {ours} / {theirs} = {ratio:.2f}×   target {target}×: {'met' if ratio >= target else 'MISSED'}")
    for pair, target in workload.memory_targets.items():
        ours, theirs = (statistics.median(run.peak_bytes for run in results[name]) / 1e9 for name in pair)
        within = ours / theirs <= target
        met &= within
        print(
            f"  {' / '.join(pair)}, peak memory = {ours:.2f} / {theirs:.2f} GB = {ours / theirs:.0%}   "
            f"target {target:.0%}: {'met' if within else 'MISSED'}"
        )
    return met


def main() -> None:
    known = workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="+", choices=[*known, "all"], metavar="WORKLOAD", help=", ".join([*known, "all"])
    )
    parser.add_argument("--measure", nargs=2, metavar=("CONTENDER", "VARIANT"), help="one run, in this process")
    arguments = parser.parse_args()
    if arguments.measure:
        contender = known[arguments.names[0]].contenders[arguments.measure[0]]
        rate = contender.measure(contender.variants[int(arguments.measure[1])])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In bytes on macOS, and elsewhere in KiB.
        print("RATE", rate, peak * (1 if sys.platform == "darwin" else 1024))
        return
    results = [compare(name, known[name]) for name in (known if "all" in arguments.names else arguments.names)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
