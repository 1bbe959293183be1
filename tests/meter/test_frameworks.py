"""Real frameworks train to the same weights with and without `watch`."""

import subprocess
import sys

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from pytest_s3throughput import Meter

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def rows(count):
    return TensorDataset(torch.linspace(0, 1, count)[:, None])


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout())

    def training_step(self, batch):
        return self.layers(batch[0]).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def summary(meter):
    return {
        name: [(epoch.samples, epoch.complete) for epoch in result.epochs]
        for name, result in meter.results.items()
    }


@pytest.mark.parametrize(("workers", "interval"), [(0, 1.0), (2, 0.5)])
def test_lightning(workers, interval):
    def fit(watch):
        lightning.seed_everything(0)
        model = Lit()
        options = {"max_epochs": 2, "val_check_interval": interval, **QUIET}
        trainer = lightning.Trainer(accelerator="cpu", **options)
        train = DataLoader(rows(32), 4, shuffle=True, num_workers=workers)
        trainer.fit(model, watch(train, name="train"), watch(DataLoader(rows(12), 4), name="val"))
        return trainer.global_step, model.layers[0].weight.tolist()

    meter = Meter()
    assert fit(meter.watch) == fit(lambda loader, name: loader)
    sanity_check = (8, False)
    assert summary(meter) == {
        "train": [(32, True)] * 2,
        "val": [sanity_check, *[(12, True)] * round(2 / interval)],
    }


@pytest.mark.slow
def test_lightning_still_shards_a_watched_loader(tmp_path):
    (tmp_path / "train.py").write_text(
        """
import lightning, torch
from pytest_s3throughput import Meter

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

meter = Meter()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
trainer.fit(Lit(), meter.watch(torch.utils.data.DataLoader(torch.zeros(32, 1), 4)))
assert (trainer.global_step, [e.samples for e in meter.result.epochs]) == (8, [16, 16])
"""
    )
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


@pytest.mark.slow
def test_hugging_faces_trainer(tmp_path):
    def fit(watch):
        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                return watch(super().get_train_dataloader(), name="train")

            def get_eval_dataloader(self, eval_dataset=None):
                return watch(super().get_eval_dataloader(eval_dataset), name="val")

        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
        data = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(30)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            # Version 4 may stop before an uneven epoch ends.
            gradient_accumulation_steps=2 if transformers.__version__[0] == "4" else 3,
            eval_strategy="epoch",
            use_cpu=True,
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:10])
        return trainer.train().global_step, model.lm_head.weight.tolist()

    meter = Meter()
    assert fit(meter.watch) == fit(lambda loader, name: loader)
    assert summary(meter) == {"train": [(30, True)] * 2, "val": [(10, True)] * 2}
