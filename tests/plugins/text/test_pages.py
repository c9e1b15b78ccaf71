import json
from pathlib import Path

import pytest

import graftrl
import pages


class Small:
    """Stands a tiny model in for any, so that nothing is downloaded, and makes the run short."""

    def __init__(self, model):
        self.settings = {"model": model, "steps": 1, "max_reply_tokens": 4}

    @graftrl.hookimpl
    def graftrl_configure(self, settings):
        settings |= self.settings


@pytest.mark.parametrize("page", ["text.md", "grpo.md"])
def test_the_code_on_a_page_runs(page, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("questions.jsonl").write_text("\n".join(json.dumps({"question": i, "answer": i}) for i in range(9)))
    manager = graftrl.registry.registry().manager
    name = manager.register(Small(model_folder))
    try:
        pages.run(pages.ROOT / "docs" / page)
    finally:
        manager.unregister(name=name)
    assert Path("page.py").read_text()
