"""The comparison as text: a table for each traffic, with the median and range of the runs."""

from statistics import median

from patcher.lab.report.text import MISSING, format_number, format_share, format_table

# A label, the path to the figure in replay's JSON, and its format.
FIGURES = [
    ("Failed requests", "failed", "{:g}".format),
    ("Inside the targets", "inside_targets", format_share),
    ("Mean TTFT, ms", "all.ttft_ms.mean", format_number),
    ("Short prompts' p99 TTFT, ms", "short.ttft_ms.p99", format_number),
    ("Long prompts' mean TTFT, ms", "long.ttft_ms.mean", format_number),
    ("Worst TTFT, ms", "all.ttft_ms.max", format_number),
    ("p99 ITL, ms", "all.itl_ms.p99", format_number),
    ("Longest ITL, ms", "all.itl_ms.max", format_number),
    ("Mean TPOT, ms", "all.tpot_ms.mean", format_number),
    ("Prefix-cache hits", "cache_hit_share", format_share),
    ("Requests a second", "throughput.requests_per_s", format_number),
    ("Total time, s", "total_time_s", format_number),
]


def format_report(setup: dict[str, str], replays: list[dict]) -> str:
    settings = list(dict.fromkeys(each["setting"] for each in replays))
    labels = [f"{number}: {setting.split()[0]}" for number, setting in enumerate(settings, 1)]
    lines = [f"{name}: {value}" for name, value in setup.items()]
    lines += [f"Setting {number}: {setting}" for number, setting in enumerate(settings, 1)]
    lines += ["Times are measured. A cell holds the median of the runs, and their range."]
    for traffic in dict.fromkeys(each["traffic"] for each in replays):
        columns = [
            [r["summary"] for r in replays if (r["setting"], r["traffic"]) == (setting, traffic)]
            for setting in settings
        ]
        rows = [["Runs", *(str(len(runs)) for runs in columns)]]
        rows += [
            [label, *(_cell(runs, path, show) for runs in columns)] for label, path, show in FIGURES
        ]
        lines += ["", f"Traffic: {traffic}", "", format_table(["", *labels], rows)]
    return "\n".join(lines)


def _cell(summaries, path, show) -> str:
    values = summaries
    for key in path.split("."):
        values = [value[key] for value in values if value[key] is not None]
    if not values:
        return MISSING
    low, middle, high = map(show, (min(values), median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"
