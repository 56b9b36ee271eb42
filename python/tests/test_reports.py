import os
import signal
import subprocess
import sys
import threading

import models
import numpy as np
import pytest

import qfuse


def test_explain_shows_the_kernels(session):
    report = session.explain(dims={"batch": 3})
    assert report["outputs"][0]["shape"] == [3, 10]
    assert "linear + requantize" in repr(report)
    assert report._repr_html_().count("<tr>") == len(report["steps"]) + 1


def test_names_from_a_model_stay_text():
    report = qfuse.Report(declined=[{"rule": "post-op", "node": "<b>\x1b", "reason": "none"}])
    assert "<b>" not in report._repr_html_()
    assert "\x1b" not in repr(report)


def test_verify_bench_and_tune_take_inputs(device):
    session = qfuse.InferenceSession(models.sum_and_product(), device)
    feed = {"a": np.ones((2, 5)), "file": np.ones((2, 5))}
    assert session.verify(feed)["ok"]
    assert session.bench(feed)["inputs"][1]["shape"] == [2, 5]
    tuning = session.tune(feed, budget=0.2)
    assert tuning["candidates"][tuning["selected"]]["device"] == device
    assert "samples_per_s" in repr(tuning)
    assert (session.run(["sum"], feed)[0] == 2).all()


def test_the_commands_error_is_raised(session):
    with pytest.raises(qfuse.Error, match="width"):
        session.explain(dims={"width": 3})


def test_ctrl_c_stops_a_tuning(digits):
    session = qfuse.InferenceSession(digits, "reference")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            session.tune(dims={"batch": 4096}, budget=3600)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_the_command_needs_nothing_in_the_home_folder(digits, tmp_path):
    command = [sys.executable, "-m", "qfuse", "verify", digits, "--device", "cpu"]
    environment = {**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "on cpu: ok" in child.stdout
