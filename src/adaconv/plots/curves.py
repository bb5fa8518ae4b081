"""A run's loss and scores, epoch by epoch."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot_curves(history: list[dict[str, float]]) -> Figure:
    figure = Figure(figsize=(8, 3), layout="tight")
    loss_axes, score_axes = figure.subplots(1, 2)
    epochs = [row["epoch"] for row in history]
    for name in [name for name in history[0] if name != "epoch"]:
        axes = loss_axes if name == "loss" else score_axes
        axes.plot(epochs, [row[name] for row in history], marker=".", label=name)
    for axes, title in ((loss_axes, "Training loss"), (score_axes, "Validation")):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    score_axes.legend()
    return figure
