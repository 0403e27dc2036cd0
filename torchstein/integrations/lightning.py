"""``Monitor`` as a Lightning callback."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, loggers
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DistributedSampler

from torchstein._support.checks import check_count
from torchstein.files.atomic import atomic_write
from torchstein.integrations.torchmetrics import scalars
from torchstein.integrations.watching import Watching
from torchstein.model import Model
from torchstein.monitor import Monitor
from torchstein.results.stopping import StoppingRule
from torchstein.results.types import Result


class GoodnessOfFitCallback(Callback):
    """Test the model on the validation rows, and log ``gof/effect_size``, ``gof/pvalue`` and more.

    It runs in ``fit``, ``validate`` and ``test``, which logs ``gof/test/pvalue`` and so on.
    The sanity check is skipped, and so is the padding that Lightning's sampler adds.

    Args:
        model: The model to test. By default, the only one in the LightningModule.
        rows: A function from a batch to its rows. By default the batch, or its x.
        patience: Stop training by a ``StoppingRule`` with this patience. By default, never.
        plot_every: Log ``result.plot()`` at every so many checks. By default, once at the end.
        dataloader_idx: The validation or test loader to read, if there are several.
        prefix: What the logged names begin with.
        **options: For ``Monitor``, such as ``rng`` and ``independent``.

    Attributes:
        result: The latest ``Result``.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        rows: Callable[[Any], Any] | None = None,
        patience: int | None = None,
        plot_every: int | None = None,
        dataloader_idx: int = 0,
        prefix: str = "gof",
        **options: Any,
    ) -> None:
        self._model = None if model is None else Watching(model, model)
        self.rows, self.options = rows, options
        self.dataloader_idx, self.prefix = dataloader_idx, prefix
        self.plot_every = None if plot_every is None else check_count(plot_every, "plot_every")
        self.rule = None if patience is None else StoppingRule(patience=patience)
        self.monitor: Monitor | None = None
        self.result: Result | None = None
        self.n_checks = self._loader = 0

    @property
    def model(self) -> nn.Module | None:
        """The model that was given, if any."""
        return self._model.value if self._model else None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self.prefix)

    def state_dict(self) -> dict[str, Any]:
        return {"n_checks": self.n_checks, "rule": self.rule and self.rule.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.n_checks = state_dict["n_checks"]
        if self.rule and state_dict["rule"]:
            self.rule.load_state_dict(state_dict["rule"])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.result = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.monitor = None
        if trainer.sanity_checking:
            return
        loaders = _listed(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
        self._loader = self.dataloader_idx if len(loaders) > 1 else 0
        if not 0 <= self._loader < len(loaders):
            raise ValueError(f"dataloader_idx={self._loader}, but there are {len(loaders)} loaders")
        sampler = getattr(loaders[self._loader], "sampler", None)
        padded: dict[str, Any] = (
            {"sampler": sampler} if isinstance(sampler, DistributedSampler) else {}
        )
        model = _only_model(pl_module) if self.model is None else self.model
        self.monitor = Monitor(model, **padded | self.options)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.monitor and dataloader_idx == self._loader:
            self.monitor.update(self.rows(batch) if self.rows else batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.monitor:
            return
        self.result, self.monitor = self.monitor.compute(), None
        values = {self._name(name, trainer): x for name, x in scalars(self.result).items()}
        # The ranks already agree, but Lightning warns of values that it has not averaged.
        pl_module.log_dict(values, sync_dist=True)
        fitting = trainer.state.fn == "fit"
        self.n_checks += fitting
        if not fitting or (self.plot_every and self.n_checks % self.plot_every == 0):
            self._log_plot(trainer)
        if fitting and self.rule and self.rule.should_stop(self.result):
            trainer.should_stop = True

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.plot_every or self.n_checks % self.plot_every:
            self._log_plot(trainer)

    def _name(self, name: str, trainer: Trainer) -> str:
        """Test rows stay off the validation curves."""
        return f"{self.prefix}/test/{name}" if trainer.testing else f"{self.prefix}/{name}"

    def _log_plot(self, trainer: Trainer) -> None:
        if self.result and trainer.is_global_zero and trainer.loggers:
            figure = self.result.plot(Figure())
            for logger in trainer.loggers:
                _log_figure(logger, self._name("plot", trainer), figure, trainer)


def _only_model(module: LightningModule) -> Model:
    models = [part for part in module.modules() if isinstance(part, Model)]
    # A tilt holds its base, which is no rival to it.
    inner = {part for model in models for part in model.modules() if part is not model}
    models = [model for model in models if model not in inner]
    if len(models) != 1:
        raise ValueError(
            f"{type(module).__name__} holds {len(models)} torchstein models; "
            "give the one to test as GoodnessOfFitCallback(model)"
        )
    return models[0]


def _listed(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def _log_figure(logger: loggers.Logger, name: str, figure: Figure, trainer: Trainer) -> None:
    """Loggers share no call for figures. One that has none gets a PNG file in its folder."""
    step = trainer.global_step
    file_name = f"{name.replace('/', '-')}-{step}.png"
    if isinstance(logger, loggers.TensorBoardLogger):
        logger.experiment.add_figure(name, figure, step, close=False)
    elif isinstance(logger, loggers.WandbLogger):
        logger.log_image(name, [figure], step=None)
    elif isinstance(logger, loggers.MLFlowLogger):
        logger.experiment.log_figure(logger.run_id, figure, file_name)
    elif isinstance(logger, loggers.CometLogger):
        logger.experiment.log_figure(name, figure, step=step)
    else:
        folder = Path(logger.log_dir or trainer.default_root_dir)
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / file_name) as file:
            figure.savefig(file, format="png")
