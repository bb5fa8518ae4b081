"""A model, its task and its data, as Lightning wants them."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from math import isfinite
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import RichProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from rich import get_console
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchmetrics import MeanMetric

from adaconv.data.dataset import LabelledImages
from adaconv.models import save_checkpoint
from adaconv.nn import BoxConv2d
from adaconv.training.device import choose_device
from adaconv.training.recipes import Recipe, make_optimizer, one_cycle, rate_factors
from adaconv.training.run import Run, replacing
from adaconv.training.tasks import Scores, Task


class Scorer(pl.LightningModule):
    """Scores a model on `validation`, leaving the result in `scores`."""

    def __init__(
        self, model: nn.Module, task: Task, validation: LabelledImages, workers: int | None = None
    ) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)
        self.task, self.validation, self.workers = task, validation, workers
        self.scores: Scores = {}

    def loader(self, data: Any, batch_size: int, **options: Any) -> DataLoader:
        # On a CPU the model already keeps every core busy.
        spare_cores = (os.cpu_count() or 1) // self.trainer.num_devices
        default = 0 if self.device.type == "cpu" else min(spare_cores, 8)
        return DataLoader(
            data,
            batch_size,
            collate_fn=self.task.collate,
            num_workers=default if self.workers is None else self.workers,
            pin_memory=self.device.type == "cuda",
            **options,
        )

    def val_dataloader(self) -> DataLoader:
        # DistributedSampler would even out the shares by counting some images twice.
        count, processes = len(self.validation), self.trainer.world_size
        if count < processes:
            raise ValueError(f"{processes} processes cannot share {count} validation images")
        share = Subset(self.validation, range(self.global_rank, count, processes))
        return self.loader(share, self.task.scoring_batch)

    def validation_step(self, batch: Any, index: int) -> None:
        self.task.update(self.model, *batch)

    def on_validation_epoch_end(self) -> None:
        self.scores = self.task.finish()


class Learner(Scorer):
    """Trains on `data`. With a `run`, each epoch is reported and saved there."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        data: LabelledImages,
        validation: LabelledImages,
        recipe: Recipe,
        seed: int = 0,
        run: Run | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__(model, task, validation, workers)
        self.data, self.recipe, self.seed, self.run = data, recipe, seed, run
        # From the first weights, so that a resumed run has the same optimiser groups.
        self.factors = rate_factors(self, recipe)
        self.mean_loss = MeanMetric(nan_strategy="disable")
        self.history: list[dict[str, float]] = []

    def _batching(self) -> tuple[DistributedSampler, int]:
        sampler: DistributedSampler = DistributedSampler(
            self.data, self.trainer.world_size, self.global_rank, seed=self.seed
        )
        sampler.set_epoch(self.current_epoch)
        return sampler, min(self.recipe.batch_size, len(sampler))

    def train_dataloader(self) -> DataLoader:
        # Seeding each epoch afresh lets a resumed run repeat an unbroken one exactly.
        torch.manual_seed(hash((self.seed, self.current_epoch, self.global_rank)))
        sampler, batch_size = self._batching()
        # Lightning starts the loader once more in an unbroken run, and each start draws a number.
        starts = torch.Generator().manual_seed(torch.initial_seed())
        return self.loader(self.data, batch_size, sampler=sampler, drop_last=True, generator=starts)

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self, self.recipe, self.trainer.world_size, self.factors)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._rate(step))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _rate(self, step: int) -> float:
        sampler, batch_size = self._batching()
        steps = len(sampler) // batch_size * self.recipe.epochs
        return one_cycle(step, steps, self.recipe.warmup)

    def training_step(self, batch: Any, index: int) -> Tensor:
        loss = self.task.loss(self.model, *batch)
        self.mean_loss.update(loss.detach())
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        for layer in self.model.modules():
            if isinstance(layer, BoxConv2d):
                layer.clip_boxes()

    def on_train_epoch_end(self) -> None:
        epoch, loss = self.current_epoch + 1, self.mean_loss.compute().item()
        self.mean_loss.reset()
        if not isfinite(loss):
            raise ValueError(f"the loss became {loss} in epoch {epoch}: train with a lower --lr")
        scores = {name: value for name, value in self.scores.items() if not isinstance(value, dict)}
        self.history.append({"epoch": epoch, "loss": loss, **scores})
        if self.run is not None:
            self._save(self.run)

    def best(self) -> dict[str, float]:
        """The best epoch so far; of equals, the latest."""
        return max(reversed(self.history), key=lambda row: row[self.task.headline])

    def _save(self, run: Run) -> None:
        # The resume point follows the best model, so it never counts on a file that a kill lost.
        latest = self.history[-1]
        if not self.trainer.is_global_zero:
            self.trainer.save_checkpoint(run.last, weights_only=False)  # Only process 0 writes.
            return
        if self.best() is latest:
            save_checkpoint(self.model, run.best, {"card": asdict(self.task.card), **latest})
        with replacing(run.last) as path:
            self.trainer.save_checkpoint(path, weights_only=False)
        run.write_history(self.history)
        figures = "  ".join(f"{name} {value:.4f}" for name, value in list(latest.items())[1:])
        line = f"epoch {latest['epoch']}/{self.recipe.epochs}  {figures}"
        get_console().print(line, soft_wrap=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]


@contextmanager
def make_trainer(
    device: str = "auto", precision: str = "32-true", progress: bool = True, **options: Any
) -> Iterator[pl.Trainer]:
    """A trainer on one device, or on one for each process that `torchrun` started."""
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    launched = TorchElasticEnvironment.detect()
    per_machine = int(os.environ["LOCAL_WORLD_SIZE"]) if launched else 1
    processes = int(os.environ["WORLD_SIZE"]) if launched else 1
    device = choose_device(device)
    if precision == "auto":
        half = "bf16" if device == "cuda" and torch.cuda.is_bf16_supported(False) else "16"
        precision = f"{half}-mixed" if device == "cuda" else "32-true"
    with warnings.catch_warnings():
        # Advice on the Trainer's settings, which a user of the commands cannot act on.
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="pytorch_lightning")
        yield pl.Trainer(
            accelerator=device,
            devices=per_machine,
            num_nodes=processes // per_machine,
            strategy="ddp" if processes > 1 else "auto",
            plugins=[TorchElasticEnvironment() if launched else LightningEnvironment()],
            precision=precision,  # type: ignore[arg-type]
            callbacks=[RichProgressBar()] if progress else [],
            enable_progress_bar=progress,
            enable_checkpointing=False,
            enable_model_summary=False,
            logger=False,
            num_sanity_val_steps=0,
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            **options,
        )


def is_first_process() -> bool:
    return not TorchElasticEnvironment.detect() or os.environ["RANK"] == "0"
