import sys

import pytest

from graftrl import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process and in `tmp_path`. Gives the exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["graftrl", *line.split()])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, "".join(capsys.readouterr())

    return run
