"""Runs as a table and as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from splitserve.bench.summary import Limits, Spread, Summary

_COLUMNS = "{:>13} {:>8} {:>6} {:>9} {:>19} {:>17} {:>9} {:>5}"
TABLE_HEAD = "\n".join(
    [
        _COLUMNS.format("", "", "", "output", "first token, ms", "gap, ms", "worst gap", "").rstrip(),
        _COLUMNS.format("load", "requests", "failed", "tokens/s", "p50 / p90 / p99", "p50 / p90 / p99", "p90", "good"),
    ]
)
_ERRORS_SHOWN = 3


def table_row(run: Summary) -> str:
    row = _COLUMNS.format(
        f"{run.streams} streams" if run.rate is None else f"{run.rate:.3g} req/s",
        run.requests,
        sum(run.errors.values()),
        f"{run.output_tokens_per_second:.1f}",
        _spread(run.first_token_ms),
        _spread(run.gap_ms),
        f"{run.worst_gap_ms.p90:.0f}" if run.worst_gap_ms else "-",
        f"{run.good_share:.0%}",
    )
    commonest = sorted(run.errors.items(), key=lambda error: -error[1])[:_ERRORS_SHOWN]
    notes = [f"{count:>22} x {error[:200]!r}" for error, count in commonest]
    return "\n".join([row + (" (cut short)" if run.cut_short else ""), *notes])


def _spread(spread: Spread | None) -> str:
    return f"{spread.p50:.0f} / {spread.p90:.0f} / {spread.p99:.0f}" if spread else "-"


def _points(runs: Sequence[Summary], name: str, cut_short: bool) -> tuple[list[float], list[float]]:
    """A run that was cut short lacks its slowest requests, so it does not belong on the line."""
    chosen = [run for run in runs if run.cut_short == cut_short and getattr(run, name)]
    points = sorted((run.rate or run.streams or 0, getattr(run, name).p90) for run in chosen)
    return [load for load, _ in points], [ms for _, ms in points]


def plot(systems: Mapping[str, Sequence[Summary]], limits: Limits, file: Path) -> None:
    """Latency against load, with a line for each system."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    is_open = any(run.rate is not None for runs in systems.values() for run in runs)
    panels = (
        ("first_token_ms", "Time to first token", limits.first_token_ms),
        ("worst_gap_ms", "Longest gap in a request", limits.gap_ms),
    )
    for axes, (name, title, limit) in zip(figure.subplots(1, 2), panels, strict=True):
        for system, runs in systems.items():
            label = system.replace("$", r"\$")  # or it would be read as a formula
            [line] = axes.plot(*_points(runs, name, cut_short=False), marker="o", label=label)
            axes.plot(*_points(runs, name, cut_short=True), "x", color=line.get_color())
        if any(run.cut_short for runs in systems.values() for run in runs):
            axes.plot([], [], "x", color="grey", label="failed, cut short")
        axes.axhline(limit, color="grey", linestyle="--", label="limit")
        axes.set(title=title, xlabel="requests/s" if is_open else "streams", ylabel="ms, 90th percentile", yscale="log")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.grid(alpha=0.3, which="both")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(file, dpi=110)
