"""Two gloo ranks on loopback, started once by torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchstein as ts
from tests.calibration import assert_level
from tests.training import every_source
from tests.training.rows import exact_rows, lattice, watched


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    options = [*launch.split(), "--local-addr=127.0.0.1", "-m", "tests.training.two_ranks"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, str(folder)],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture
def found(ranks):
    return ranks[0]


def test_every_rank_gets_the_same_results(ranks):
    assert ranks[0] == ranks[1]


def test_level_on_uneven_sorted_shards(found):
    assert_level(found["level"])


@pytest.mark.parametrize("case", ["uneven", "empty", "repeated", "long"])
def test_all_rows_count_once(found, case):
    alone, result = ts.gof_test(lattice(), exact_rows(1000, 0, coupling=0.45), rng=0), found[case]
    assert (result["n_rows"], result["pvalue"]) == (1000, 0.001)
    assert result["findings"][0]["kind"] == "scale"
    assert result["findings"][0]["observed"] == pytest.approx(alone.findings[0].observed)
    assert result["effect_size"] == pytest.approx(alone.effect_size, abs=3 * alone.effect_error)


@pytest.mark.parametrize("case", ["uneven", "empty", "repeated"])
def test_anytime_evidence_is_that_of_one_process(found, case):
    rows, result = exact_rows(1000, 0, coupling=0.45), found["anytime"][case]
    alone = watched(lattice(), [rows], anytime=True, rng=0)
    assert (result["n_rows"], bool(result["findings"])) == (1000, True)
    assert result["statistic"] == pytest.approx(alone.statistic, rel=0.25)


def test_anytime_level_and_a_chain_on_one_rank(found):
    assert_level(found["anytime level"], uniform=False)
    assert "one chain" in found["anytime chain"]


def test_a_single_row_and_padding(found):
    assert found["one row"]["n_rows"] == 1
    assert found["padded"] == [101, 101]


def test_different_models_are_refused(found):
    assert "different models" in found["different"]


def test_a_recording_is_tested_in_blocks(found):
    assert found["recording"]["route"] == "signs"
    assert found["recording"]["pvalue"] <= 0.05


def test_the_family_test_has_level_and_power(found):
    assert_level(found["family level"], slack=1.5)
    for result in (found["family"], found["family, empty"]):
        assert (result["question"], result["pvalue"], result["n_rows"]) == ("family", 0.025, 2000)
        assert result["findings"][0]["sites"] == [0, 1, 2]
    assert found["family, empty"]["n_missing"] == 40
    assert found["family, few"]["decided"]
    assert found["fitted"] == "family"


@pytest.mark.parametrize("name", every_source.SOURCES)
def test_a_table_a_stream_and_two_ranks_give_one_verdict(found, name, monkeypatch):
    tables = every_source.verdicts(name)
    monkeypatch.setattr("torchstein.goodness.stream.MOST_WAITING", 256)
    monkeypatch.setattr("torchstein.goodness.reading.HELD_CELLS", 2000)
    streams = every_source.verdicts(name, in_batches=True)
    for table, stream, shared in zip(tables, streams, found["sources"][name], strict=True):
        for key in ("question", "route", "decided", "n_rows", "n_missing"):
            assert table[key] == stream[key] == shared[key]
        for other in (stream, shared):
            assert other["effective_rows"] == pytest.approx(table["effective_rows"], rel=0.4)
    for true, wrong, family in (tables, streams, found["sources"][name]):
        assert true["pvalue"] > 0.003
        assert wrong["pvalue"] <= 0.003
        assert wrong["findings"][0]["sites"] == [2]
        assert family["pvalue"] == pytest.approx(tables[2]["pvalue"], abs=0.25)


def test_lightning_leaves_out_its_padding(found):
    assert found["lightning"]["n_rows"] == 301
    assert found["metric"] == pytest.approx(found["lightning"]["effect_size"], abs=0.2)
