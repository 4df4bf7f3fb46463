"""The benchmark's cases, tables and plot, on the small test scene."""

import json

import pytest

from benchmarks.nerf import cases, retraining, tables
from benchmarks.nerf.__main__ import main
from tests.aegis.helpers import TOY


def test_cases_reuse_a_protected_run_and_print_their_tables(protected_trainer, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(cases.LABELS, "mic", "ball")
    monkeypatch.setattr(retraining, "STEP_COUNT", 2)
    (tmp_path / "protect-mic").symlink_to(protected_trainer.config.output_dir)
    (tmp_path / "protect-mic.json").write_text("{}")
    main(["curve-mic", "retrained-mic", "overhead", "--transfer-models", TOY, "--output", str(tmp_path)])

    curve = json.loads((tmp_path / "curve-mic.json").read_text())["curve"]
    assert [point["quality"]["psnr"] for point in curve] == pytest.approx(cases.CURVE_PSNRS, abs=1.5)
    assert [tables.count_retained_views(point["models"]) for point in (curve[0], curve[-1])] == [(2, 2), (0, 2)]
    assert (tmp_path / "curve-mic.png").stat().st_size > 5000
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("unseen classifier 0 of 2", "| retrained-mic |", "| protected |"))


def test_equal_time_comparison_enforces_the_budget_of_the_default_recipe(base_run, tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "get_base_run", lambda _: base_run)
    monkeypatch.setattr(cases, "EQUAL_TIME_TARGET", TOY)
    monkeypatch.setattr(cases, "EQUAL_TIME_SECONDS", 0.1)
    monkeypatch.setattr(cases, "EQUAL_TIME_SETTINGS", {"default": (43,), "adv-ft": (0.003,)})
    result = cases.compare_at_equal_time(tmp_path)
    assert 43 <= result["points"][0]["quality"]["psnr"] < 44.5
    assert "| adv-ft | 0.003 |" in tables.format_tables({"sweep": result})
