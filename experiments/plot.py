"""This module plots pass rates against tokens, with a thick line for an arm and a thin one for each seed."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from experiments.tables import Arms, mean_curve


def plot(arms: Arms, title: str, file: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, trials in arms.items():
        (line,) = axes.plot(*zip(*mean_curve(trials), strict=True), marker="o", label=name)
        for trial in trials:
            axes.plot(*zip(*trial.curve, strict=True), color=line.get_color(), linewidth=0.6, alpha=0.4)
    axes.set(title=title, xlabel="tokens of rollouts, probes and the writer", ylabel="held-out tasks passed")
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(frameon=False)
    figure.savefig(file, dpi=120)
