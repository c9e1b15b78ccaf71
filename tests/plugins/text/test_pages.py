import json
import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize("page", ["text.md", "grpo.md"])
def test_the_python_on_a_page_runs(page, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in tiny(max_position_embeddings=512).values():
        part.save_pretrained("my/model")
    Path("questions.jsonl").write_text("\n".join(json.dumps({"question": i, "answer": i}) for i in range(9)))
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    Path("page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py", run_name="__main__")
