import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import torchstein as ts
from tests.calibration import assert_level
from tests.training.rows import exact_rows, lattice, recording
from torchstein._support import limits


def mapped(rows, tmp_path):
    np.save(tmp_path / "rows.npy", rows.numpy().astype(np.int8))
    return np.load(tmp_path / "rows.npy", mmap_mode="r")


def sources(rows, tmp_path):
    labelled = TensorDataset(rows, torch.zeros(len(rows)))
    return [
        DataLoader(labelled, 32),
        DataLoader(labelled, 32, shuffle=True),
        labelled,
        iter(rows.split(50)),
        list(rows.split(50)),
        mapped(rows, tmp_path),
    ]


def test_a_short_stream_is_tested_as_its_table(tmp_path, device):
    model, rows = lattice(device=device), exact_rows(200, 0)
    state, whole = torch.get_rng_state(), ts.gof_test(model, rows, rng=0)
    for source in sources(rows, tmp_path):
        assert ts.gof_test(model, source, rng=0).to_dict() == whole.to_dict()
    assert torch.equal(state, torch.get_rng_state())


def test_a_stream_may_exceed_what_memory_holds(small_pieces, tmp_path, monkeypatch, device):
    model, rows = lattice(device=device), exact_rows(3000, 0, coupling=0.4)
    monkeypatch.setattr(limits, "MAX_CELLS", 6000)
    monkeypatch.setattr(limits, "WORKING_CELLS", 3000)
    results = [ts.gof_test(model, source, rng=0) for source in sources(rows, tmp_path)]
    assert {(r.n_rows, r.pvalue, r.statistic) for r in results} == {
        (3000, 0.001, results[0].statistic)
    }
    with pytest.raises(ValueError, match="more than the limit"):
        ts.gof_test(model, mapped(rows, tmp_path), refit=True)


def test_a_streamed_recording_keeps_the_level_and_has_power(small_pieces, device):
    def run(seed, coupling):
        batches = iter(recording(2000, seed, coupling, stay=0.6).split(500))
        return ts.gof_test(lattice(device=device), batches, rng=seed, n_resamples=99)

    results = [run(seed, 0.3) for seed in range(100)]
    assert np.mean([result.route == "signs" for result in results]) > 0.9
    assert_level([result.pvalue for result in results], slack=1.5)
    assert np.mean([run(seed, 0.5).pvalue <= 0.05 for seed in range(10)]) >= 0.8


def test_dependence_that_shows_late_is_not_taken_for_a_misfit(small_pieces):
    rows = torch.cat([exact_rows(400, 0), recording(6000, 0, stay=0.8)])
    result = ts.gof_test(lattice(), iter(rows.split(500)), rng=0)
    assert not result.decided
    assert "independent=False" in result.obstacle
    assert ts.gof_test(lattice(), iter(rows.split(500)), rng=0, independent=False).decided


def test_training_rows_are_never_taken_for_fresh_ones(small_pieces):
    rows = exact_rows(1000, 0)
    model = ts.fit(ts.Ising, rows)
    assert ts.gof_test(model, iter(rows.split(100)), rng=0, n_resamples=19).question == "family"
    fresh = ts.gof_test(model, iter(exact_rows(5000, 1, 0.4).split(500)), rng=0)
    assert fresh.question == "model"
    assert "family was not tested" in fresh.notes[0]


def test_missing_values_groups_and_row_numbers(small_pieces):
    equal = ts.FactorGraph([2] * 3, [((0, 1), [[0.0, -torch.inf], [0.0, 0.0]])])
    rows = ts.sample(equal, 1500, rng=0)
    rows[::10, 2], rows[1234] = torch.nan, torch.tensor([0.0, 1.0, 0.0])
    for groups in (None, np.arange(1500) // 50):
        result = ts.gof_test(equal, iter(rows.split(100)), rng=0, groups=groups)
        assert (result.n_missing, result.findings[0].rows) == (150, (1234,))
    with pytest.raises(ValueError, match="groups has 1,501 entries"):
        ts.gof_test(equal, iter(rows.split(100)), groups=np.arange(1501))


def test_streams_that_cannot_be_tested_are_refused():
    rows = exact_rows(20, 0)
    with pytest.raises(ValueError, match="no rows"):
        ts.gof_test(lattice(), iter([]))
    with pytest.raises(ValueError, match="repeats rows"):
        ts.gof_test(lattice(), DataLoader(rows, sampler=WeightedRandomSampler([1] * 20, 20)))
