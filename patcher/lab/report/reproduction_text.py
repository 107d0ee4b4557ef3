"""How well the simulator reproduces what a recording measured."""

from collections.abc import Iterator

from patcher.lab.report.comparison import METRICS
from patcher.lab.report.text import MISSING, format_number, format_share, format_table
from patcher.lab.results.summary import Metric, Statistic, Summary

_TRUSTED_WITHIN = 0.25
_CHECKED: tuple[Metric, ...] = ("ttft_ms", "tpot_ms")
_STATISTICS: tuple[Statistic, ...] = ("mean", "p90")


def format_reproduction(measured: Summary, modelled: Summary) -> str:
    header, *rows = reproduction_rows(measured, modelled)
    return "\n\n".join([format_table(header, rows), *reproduction_warnings(measured, modelled)])


def reproduction_rows(measured: Summary, modelled: Summary) -> list[list[str]]:
    rows = [["Under the recorded setting", "measured", "modelled", "error"]]
    for metric in _CHECKED:
        if (real := measured["all"][metric]) and (model := modelled["all"][metric]):
            for name in _STATISTICS:
                error = f"{model[name] / real[name] - 1:+.0%}" if real[name] else MISSING
                label = f"{METRICS[metric]} {name}, ms"
                rows.append([label, format_number(real[name]), format_number(model[name]), error])
    runs = (measured, modelled)
    rows.append(["Inside targets", *(format_share(run["inside_targets"]) for run in runs), ""])
    rows.append(["Prefix-cache hits", *(format_share(run["cache_hit_share"]) for run in runs), ""])
    return rows


def reproduction_warnings(measured: Summary, modelled: Summary) -> Iterator[str]:
    for metric in _CHECKED:
        real, model = measured["all"][metric], modelled["all"][metric]
        if real and model and abs(model["mean"] - real["mean"]) > _TRUSTED_WITHIN * real["mean"]:
            yield (
                f"The simulation misses the recorded mean {METRICS[metric]} by over "
                f"{_TRUSTED_WITHIN:.0%}. Confirm the winner in a trial before you rely on it."
            )
