"""Set up `.venv` in this checkout if need be, then run the demo, the tests or the linters.

Usage: python scripts/run.py demo|test|lint [options for the demo or for pytest]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extra: str) -> None:
    """Install the project with an extra, unless that was done for this `pyproject.toml`."""
    project, stamp = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / f"{extra}.installed"
    if stamp.exists() and stamp.read_bytes() == project:
        return
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    run("pip", "install", "--editable", f".[{extra}]", cwd=ROOT)
    stamp.write_bytes(project)


def run(*command: str, cwd: Path | None = None) -> None:
    """Run a module of the environment, and stop if it fails."""
    if status := subprocess.call([PYTHON, "-m", *command], cwd=cwd):
        sys.exit(status)


match sys.argv[1:]:
    case ["demo", *options]:
        install("all")
        run("adaconv", "demo", *options)
    case ["test", *options]:
        install("dev")
        # The test processes share the cores, so idle threads must not spin.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        run("pytest", "--numprocesses=auto", "--maxprocesses=4", *options, cwd=ROOT)
    case ["lint"]:
        install("dev")
        run("ruff", "check", cwd=ROOT)
        run("ruff", "format", "--check", cwd=ROOT)
        run("mypy", cwd=ROOT)
    case _:
        sys.exit(__doc__)
