"""A Lightning Trainer that logs GPU figures, host figures and step times.

python examples/lightning_trainer.py
GPU_NODE_EXPORTER_DEMO=h100 python examples/lightning_trainer.py   # with simulated GPU figures
"""

import csv

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from gpu_node_exporter.training.lightning import GpuMonitor


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch):
        features, target = batch
        return torch.nn.functional.mse_loss(self.layer(features), target)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main():
    features = torch.randn(4096, 64)
    loader = DataLoader(TensorDataset(features, features.sum(dim=1, keepdim=True)), batch_size=32)
    logger = CSVLogger(".")
    trainer = lightning.Trainer(
        devices=1,
        max_time={"seconds": 5},
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[GpuMonitor(filesystem=False, network=False)],
    )
    trainer.fit(Regression(), loader)

    with open(logger.experiment.metrics_file_path) as file:
        *_, last = csv.DictReader(file)
    for key, value in last.items():
        if key.startswith(("train/step/", "train/gpu0/")):
            print(f"{key:<45}{value}")


if __name__ == "__main__":
    main()
