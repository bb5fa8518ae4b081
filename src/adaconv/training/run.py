"""A run's folder. Every file in it is replaced in one step, so a kill leaves it whole."""

import csv
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adaconv.data.files import reading
from adaconv.plots.curves import plot_curves


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` if the block ends well."""
    scratch = path.with_name(f".partial-{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = folder / "settings.json"
        self.best = folder / "best.safetensors"
        self.last = folder / "last.ckpt"
        self.metrics = folder / "metrics.csv"
        self.curves = folder / "curves.png"

    def saved_settings(self) -> dict[str, Any]:
        if not self.settings.exists():
            return {}
        with reading(self.settings):
            return json.loads(self.settings.read_bytes())

    def check_free(self, resume: bool) -> None:
        files = (self.settings, self.best, self.last, self.metrics, self.curves)
        if not resume or not self.settings.exists():
            for path in filter(Path.exists, files):
                advice = "pass --resume to continue that run, or " if path == self.settings else ""
                raise FileExistsError(f"{path} exists: {advice}choose another --out")
        elif self.metrics.exists() and not self.last.exists():
            raise FileExistsError(f"{self.last} is gone, so resuming would replace the whole run")

    @contextmanager
    def claim(self, settings: dict[str, Any], resume: bool) -> Iterator[None]:
        """Keep other trainings out of the folder until the block, or the process, ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"another training is running in {self.folder}") from None
        with lock:
            self.check_free(resume)
            with replacing(self.settings) as path:
                path.write_text(json.dumps(settings, indent=2) + "\n")
            yield

    def write_history(self, history: list[dict[str, float]]) -> None:
        with replacing(self.metrics) as path, path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(history[0]))
            writer.writeheader()
            writer.writerows(history)
        with replacing(self.curves) as path:
            plot_curves(history).savefig(path)
