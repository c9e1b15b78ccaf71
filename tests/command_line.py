"""graftrl's command line, run in this process, which has imported torch already."""

import contextlib
import io
import sys

import pytest

from graftrl import cli


def run(*arguments):
    """Gives the exit status, the output and the errors."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        patch.setattr(sys, "argv", ["graftrl", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
    return end.value.code or 0, out.getvalue(), err.getvalue()
