import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def concap(monkeypatch, capsys):
    """Runs the command in this process. Returns its exit status, stdout and stderr."""
    import signal
    import warnings

    from concap_scale import cli

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["concap", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run
