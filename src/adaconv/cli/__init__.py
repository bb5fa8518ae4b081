"""The `adaconv` command."""

import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. What a user can put right ends in a message, not a traceback."""
    try:
        from adaconv.cli.app import app

        app(arguments, prog_name="adaconv")
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0] or f"a package ({error})"
        sys.exit(
            f'error: this command needs {missing}: in a clone of adaconv, pip install ".[all]"'
        )
    except (OSError, ValueError) as error:
        # Messages quote file and class names, which must not steer the terminal.
        text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(error))
        sys.exit(f"error: {text}")
