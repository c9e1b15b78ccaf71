"""Learning curves as a picture."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import graftrl
from graftrl_report import extras, output
from graftrl_report.curves import curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS, MOST_PANELS = 3, 60
STYLES = ("-", "--", ":", "-.")


def plot(
    runs: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    metric: str = "episode_return",
    x: str = "steps",
) -> "Figure":
    """Draw `metric` against `x`, with a panel for each env, and write it to `out` if that is given.

    `runs` are run folders, or folders that hold them. Those that differ only in their seed are drawn as their
    mean, in a band of one standard deviation.
    """
    extras.require("plot", "matplotlib")
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = curves([runs] if isinstance(runs, str | Path) else runs, metric, x)
    if len(panels) > MOST_PANELS:
        raise graftrl.GraftError(f"These runs are of {len(panels)} envs, and a picture holds at most {MOST_PANELS}.")
    columns, rows = min(len(panels), COLUMNS), math.ceil(len(panels) / COLUMNS)
    names = list(dict.fromkeys(curve.name for drawn in panels.values() for curve in drawn))
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure((6.4 * columns, 3.8 * rows), layout="constrained")
        for place, (env, drawn) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            for curve in drawn:
                i = names.index(curve.name)  # One name has one colour in every panel.
                colour, marker = f"C{i % 10}", "o" if len(curve.x) == 1 else ""
                axes.plot(curve.x, curve.mean, color=colour, marker=marker, linestyle=STYLES[i // 10 % len(STYLES)])
                if curve.deviation.any():
                    band = curve.mean - curve.deviation, curve.mean + curve.deviation
                    axes.fill_between(curve.x, *band, color=colour, alpha=0.2, linewidth=0)
            axes.legend(axes.lines, [graftrl.printable(curve.label) for curve in drawn], frameon=False)
            axes.set(title=graftrl.printable(env), xlabel=x, ylabel=metric.replace("_", " "))
            if x != "seconds":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.25)
        if out is not None:
            with output.replacing(out, (".png", ".svg")) as scratch:
                figure.savefig(scratch, dpi=130)
    return figure
