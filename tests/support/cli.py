"""The command line, run in this process."""

import pytest

from attnreg._cli import main


def run_command(capture, *arguments):
    """Its exit status, standard output and standard error. `capture` is `capsys` or `capfd`."""
    with pytest.raises(SystemExit) as ended:
        main([*map(str, arguments)])
    return ended.value.code, *capture.readouterr()
