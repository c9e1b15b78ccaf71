"""Files that appear whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from graftrl import GraftError


@contextlib.contextmanager
def replacing(file: str | Path, suffixes: Sequence[str]) -> Iterator[Path]:
    """A scratch path, which takes the place of `file` if the block ends well."""
    target = Path(file).expanduser()
    if target.suffix.lower() not in suffixes:
        raise GraftError(f"The name of {target} must end in {' or '.join(suffixes)}.")
    with _explained(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=".graftrl-")
    with scratch as folder:
        written = Path(folder, "output" + target.suffix.lower()).resolve()
        yield written
        with _explained(target):
            written.replace(target)


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraftError(f"Cannot write {target}: {error.strerror}.") from None
