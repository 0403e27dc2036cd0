"""An Ising model that Lightning trains by the discrepancy."""

import lightning
import torch

import torchstein as ts
from tests.training.rows import lattice
from torchstein.integrations.torchmetrics import GoodnessOfFit


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = lattice(0.01)
        self.metric = GoodnessOfFit(self.model, output="effect_size", rng=0)

    def training_step(self, batch):
        return ts.GlauberSteinDiscrepancy(self.model)(batch)

    def validation_step(self, batch):
        self.metric.update(batch)
        self.log("effect", self.metric)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def trainer_options(folder):
    quiet = ("enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return {"default_root_dir": folder, "accelerator": "cpu"} | dict.fromkeys(quiet, False)
