import itertools

from nerfstudio_protect.utils import progress
from nerfstudio_protect.utils.console import enable_console_logging


def test_redirected_output_gets_one_line_per_interval(monkeypatch, capsys):
    enable_console_logging()
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=progress.LOG_INTERVAL_SECONDS / 4).__next__)
    assert list(progress.track_progress(range(10), "Marking")) == list(range(10))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[:3] for line in lines] == [["Marking:", "40%", "4/10"], ["Marking:", "80%", "8/10"]]
