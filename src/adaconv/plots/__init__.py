"""Pictures of what a model has learned, of its predictions, and of its training."""

from adaconv.plots.layers import plot_model

__all__ = ["plot_model"]
