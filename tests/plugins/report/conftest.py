import pytest

import command_line


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command line in `tmp_path`. Gives the exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status, out, err = command_line.run(*line.split())
        return status, out + err

    return run
