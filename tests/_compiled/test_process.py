"""What compiled loops do to the process: their cache, their switch, and Ctrl-C."""

import _thread
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

import torchstein as ts
from torchstein._compiled import lanes, threads
from torchstein._compiled.compiler import compiled
from torchstein.models.ergm.statistics import statistics


def run(code, folder=None, **variables):
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def test_the_cache_follows_the_sources_that_are_compiled_in_and_not_their_folder(tmp_path):
    for name in ("first", "second"):
        # The decorator needs nothing else of the package, nor torch, which is slow to load.
        folder = tmp_path / name / "loops"
        folder.mkdir(parents=True)
        shutil.copy(Path(lanes.__file__).with_name("compiler.py"), folder)
        (folder / "constant.py").write_text("VALUE = 1\n")
        head = "from loops.compiler import compiled\nfrom loops.{}\n@compiled\ndef {}"
        (folder / "inner.py").write_text(head.format("constant import VALUE", "f(): return VALUE"))
        (folder / "outer.py").write_text(head.format("inner import f", "g(): return f()"))
    code = "from loops.outer import g; print(g(), len(g.stats.cache_hits))"
    value_and_hits = partial(run, code, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert value_and_hits(tmp_path / "first") == ["1", "0"]
    assert value_and_hits(tmp_path / "second") == ["1", "1"]
    (folder / "constant.py").write_text("VALUE = 2\n")
    assert value_and_hits(tmp_path / "second") == ["2", "0"]


def test_a_loop_runs_where_no_cache_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiled(lanes.decay.py_func)(np.float32(0)) == 1


def test_the_switch_keeps_numba_out_of_the_process():
    code = """if True:
        import sys, torchstein as ts
        rows = ts.sample(ts.Ising.lattice((3, 3), coupling=0.3), 400, sweeps=30, rng=0)
        print(ts.gof_test(ts.Ising.lattice((3, 3), coupling=0.1), rows, rng=0).pvalue < 0.01)
        print("numba" in sys.modules)
    """
    root = Path(ts.__file__).parents[1]
    assert run(code, root, TORCHSTEIN_COMPILED="0") == ["True", "False"]


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield partial(threads.in_threads, n_items=2, work=1e9)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_just_before_the_team_calls_back_is_not_lost(two_threads, monkeypatch):
    def team(task, *_):
        # No bytecode runs between the signal and the callback.
        steps = [_thread.interrupt_main, partial(task, None)]
        list(map(partial.__call__, map(partial, steps)))

    monkeypatch.setattr(threads, "_run_in_team", team)
    with pytest.raises(KeyboardInterrupt):
        two_threads(lambda start, stop: None)


def test_ctrl_c_in_a_loop_that_returns_arrays_stays_what_it_is(two_threads):
    model, graphs = ts.ERGM(60, {"edges": 0.0}), np.ones((500, 1770), np.int8)

    def count_for_ever():
        statistics(model.terms, graphs[:1])
        threading.Timer(0.01, _thread.interrupt_main).start()
        while True:
            statistics(model.terms, graphs)

    with pytest.raises(KeyboardInterrupt):
        count_for_ever()


@pytest.mark.parametrize("team", [threads._run_in_team, None], ids=["torch's", "own"])
def test_an_error_in_any_thread_reaches_the_caller(team, two_threads, monkeypatch):
    monkeypatch.setattr(threads, "_run_in_team", team)
    with pytest.raises(ZeroDivisionError):
        two_threads(lambda start, stop: 1 / (start - 1))
