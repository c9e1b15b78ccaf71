"""`samples.jsonl` in a run folder: episodes, for people to read."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FILE = "samples.jsonl"


def append(folder: Path, steps: int, source: str, records: Iterable[dict[str, Any]]) -> None:
    with (folder / FILE).open("a", encoding="utf-8", errors="replace") as file:
        for record in records:
            line = json.dumps({"steps": steps, "source": source} | record, ensure_ascii=False, default=str)
            # JSON leaves the second set of control characters as they are, and a terminal would obey them.
            file.write(re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")


def rewind(folder: Path, steps: int) -> None:
    """Drop what was written after `steps`, by work that a resumed run does again."""
    if (folder / FILE).exists():
        with (folder / FILE).open("r+b") as file:
            kept = 0
            for line in file:
                written = re.match(rb'\{"steps": (\d+).*\n', line)
                if not steps or written is None or int(written[1]) > steps:
                    break
                kept += len(line)
            file.truncate(kept)
