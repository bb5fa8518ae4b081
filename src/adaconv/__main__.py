"""`python -m adaconv`, which is also how `torchrun` starts it."""

from adaconv.cli import main

if __name__ == "__main__":  # Spawned loader workers import this file again.
    main()
