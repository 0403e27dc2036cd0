import copy
import pickle
from dataclasses import replace

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection, MetricTracker

import torchstein as ts
from tests.training.learner import Learner, trainer_options
from tests.training.rows import exact_rows, lattice
from torchstein.integrations.lightning import GoodnessOfFitCallback
from torchstein.integrations.torchmetrics import GoodnessOfFit, scalars


def train(folder, callbacks, epochs, logger=False, checkpoint=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        learner = Learner()
        options = trainer_options(folder) | {"logger": logger, "log_every_n_steps": 1}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **options)
        training = DataLoader(exact_rows(1000, 0, 0.5), 200, shuffle=True)
        validation = DataLoader(exact_rows(500, 1, 0.5), 128)
        trainer.fit(learner, training, validation, ckpt_path=checkpoint)
    return trainer, learner


def test_scalars_and_figures_reach_the_loggers(tmp_path):
    csv, board = CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")
    callback = GoodnessOfFitCallback(rng=0)
    _, learner = train(tmp_path, [callback], 3, [csv, board])
    table = pd.read_csv(f"{csv.log_dir}/metrics.csv").dropna(subset="gof/effect_size")
    assert len(table) == 3
    assert table["gof/effect_size"].is_monotonic_decreasing
    assert table["effect"].tolist() == pytest.approx(table["gof/effect_size"].tolist())
    assert callback.result.n_rows == 500
    assert len(list(tmp_path.glob("csv/*/gof-plot-15.png"))) == 1
    events = EventAccumulator(board.log_dir).Reload()
    assert len(events.Scalars("gof/pvalue")) == 3
    assert events.Tags()["images"] == ["gof/plot"]
    unwatched = train(tmp_path, [], 3)[1]
    assert all(map(torch.equal, learner.parameters(), unwatched.parameters()))


def test_training_stops_near_the_truth_and_the_rule_survives_a_checkpoint(tmp_path):
    callback = GoodnessOfFitCallback(rng=0, patience=3)
    trainer, learner = train(tmp_path, [callback], 100)
    assert 5 < trainer.current_epoch < 30
    assert learner.model.weights.mean().item() == pytest.approx(0.5, abs=0.07)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = GoodnessOfFitCallback(rng=0, patience=3)
    train(tmp_path, [resumed], trainer.current_epoch, checkpoint=tmp_path / "last.ckpt")
    assert resumed.state_dict() == callback.state_dict()


def test_the_metric_keeps_the_model_out_of_its_state(device):
    model, rows = lattice(device=device), exact_rows(300, 0, 0.5)
    metrics = MetricCollection({"gof": GoodnessOfFit(model, rng=0).clone()}).to(device)
    for batch in rows.split(64):
        metrics(batch)
    whole = ts.gof_test(model, rows, rng=0)
    assert metrics.compute()["effect_size"].item() == pytest.approx(whole.effect_size)
    assert metrics["gof"].monitor.model is model
    assert not metrics.state_dict()
    assert not list(metrics.parameters())
    metrics.reset()
    assert metrics["gof"].monitor.n_rows == 0


def test_every_stage_with_rows_is_checked(tmp_path):
    callback = GoodnessOfFitCallback(rng=0, dataloader_idx=1)
    trainer, learner = train(tmp_path, [callback], 1)
    rows = exact_rows(300, 2, 0.1)
    expected = ts.gof_test(learner.model, rows, rng=0).pvalue
    (logged,) = trainer.validate(learner, DataLoader(rows, 64), verbose=False)
    assert logged["gof/pvalue"] == pytest.approx(expected)
    loaders = [DataLoader(rows[:50], 64), DataLoader(rows[:200], 64)]
    logged = trainer.test(learner, loaders, verbose=False)[0]
    assert logged["gof/test/pvalue"] == pytest.approx(callback.result.pvalue)
    assert "gof/pvalue" not in logged
    callback.setup(trainer, learner, "predict")
    assert (callback.result.n_rows, callback.n_checks) == (200, 1)


def test_copies_of_a_metric_or_callback_follow_the_training():
    model, rows = lattice(0.0), exact_rows(300, 0)
    metric = GoodnessOfFit(model, output="pvalue", rng=0)
    metric.update(rows)
    untrained, holding_rows = metric.compute(), metric.clone()
    metric.reset()
    collection, tracker = (
        MetricCollection({"p": metric}).clone(prefix="v").clone(),
        MetricTracker(metric, maximize=True),
    )
    tracker.increment()
    model.load_state_dict(lattice().state_dict())
    trained = ts.gof_test(model, rows, rng=0).pvalue
    assert holding_rows.compute() == untrained < 0.01 < trained
    for twin in (collection["p"], tracker, copy.deepcopy(metric)):
        twin.update(rows)
        assert twin.compute().item() == pytest.approx(trained)
    assert copy.deepcopy(GoodnessOfFitCallback(model)).model is model


@pytest.mark.parametrize("metric_first", [True, False])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_metric_that_is_copied_with_its_network_watches_the_new_one(clone, metric_first):
    net = torch.nn.Linear(6, 1)
    metric = GoodnessOfFit(ts.EnergyModel(net, 6, states=(-1, 1)), output="pvalue", rng=0).clone()
    metric.update(exact_rows(50, 0))
    parts = [("metric", metric), ("net", net)]
    twin = clone(torch.nn.ModuleDict(parts if metric_first else parts[::-1]))
    assert twin["metric"].monitor.model.energy is twin["net"] is not net
    twin["net"].weight.data += 1
    assert twin["metric"].compute() == metric.compute()


def test_what_was_not_computed_is_logged_as_nan():
    result = replace(ts.gof_test(lattice(), exact_rows(50, 0), rng=0), effect_size=None)
    assert pd.isna(scalars(result)["effect_size"])


def test_fitting_by_the_discrepancy_recovers_the_couplings():
    model = ts.fit(ts.Ising, exact_rows(3000, 0), method="discrepancy", rng=0)
    assert (model.couplings - lattice().couplings).abs().max() < 0.1


def test_the_callback_watches_a_tilt_rather_than_its_base(tmp_path):
    learner, callback = Learner(), GoodnessOfFitCallback(rng=0)
    learner.model = ts.Tempered(learner.model, 2.0)
    trainer = lightning.Trainer(callbacks=[callback], logger=False, **trainer_options(tmp_path))
    trainer.test(learner, DataLoader(exact_rows(100, 1, 0.5), 100), verbose=False)
    assert "this Tempered model" in callback.result.hypothesis
