import re
from pathlib import Path

import numpy as np
import polars
import pytest

import graftrl
import graftrl_offline
import pages
from graftrl import hooks
from pages import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = {"text.md": "plugins/text", "grpo.md": "plugins/text", "ray.md": "plugins/ray"}
NOT_RUN = {"performance.md"}  # Its commands are the benchmarks.


def write_logs():
    rng, rows = np.random.default_rng(0), 300
    log = {"timestamp": np.arange(rows), "item_id": rng.integers(3, size=rows), "click": rng.integers(2, size=rows)}
    log |= {"propensity_score": np.full(rows, 1 / 3), "user_feature_0": rng.random(rows)}
    log |= {f"user-item_affinity_{item}": rng.random(rows) for item in range(3)}
    for name in ("log.csv", "next-week.csv"):
        polars.DataFrame(log).write_csv(name)


def write_logs_and_experts():
    write_logs()
    graftrl.make("ppo", "CartPole-v1", seed=0).save("runs/expert")
    Path("expert.py").write_text("def act(obs):\n    return 0\n")


def write_demos():
    graftrl_offline.record(lambda obs: 0, "demos", env="MountainCar-v0", episodes=2, seed=0)


READERS_FILES = {"offline.md": write_logs_and_experts, "reinforce.md": write_logs, "pipeline.md": write_demos}


@pytest.mark.parametrize("page", [page for page in PAGES if page.name not in NOT_RUN], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    if page.name in RUN_ELSEWHERE:
        assert any(page.name in test.read_text() for test in (ROOT / "tests" / RUN_ELSEWHERE[page.name]).glob("*.py"))
        return
    monkeypatch.chdir(tmp_path)
    if page.name in READERS_FILES:
        READERS_FILES[page.name]()
    # The commands of plugins.md need pip, and test_scaffold.py runs them with it.
    pages.run(page, ["python", "toml"] if page.name == "plugins.md" else pages.LANGUAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_hook_is_documented():
    documented = re.findall(r"^\| `(graftrl_\w+)\(", (ROOT / "docs" / "plugins.md").read_text(), re.MULTILINE)
    assert documented == [name for name in vars(hooks) if name.startswith("graftrl_")]
