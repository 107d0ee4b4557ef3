"""A comparison as text, and as data for JSON."""

from dataclasses import asdict

from patcher.lab.gaudi.comparison import Comparison
from patcher.lab.report.text import format_share, format_table
from patcher.serve.gaudi.bucket_file import prompt_graphs
from patcher.serve.gaudi.shapes import Limits

_HEADINGS = {
    "even": "each batch size equally often, with lengths spread evenly over the range",
    "fitting": "the requests that the buckets were chosen on",
    "held_out": "the later requests, which they were not chosen on",
}
_COLUMNS = ("Decode buckets", "Graphs", "Blocks", "Batch", "Worst step's blocks", "No bucket")


def format_report(comparison: Comparison, limits: Limits) -> str:
    lines = [f"For {limits}."]
    for label, by_plan in comparison.padding().items():
        rows = [
            [plan.name, str(len(plan.buckets))]
            + [format_share(share) for share in asdict(by_plan[plan.name]).values()]
            for plan in comparison.plans
        ]
        lines += ["", f"Modelled padding, on {_HEADINGS[label]}:", format_table(_COLUMNS, rows)]
    lines += ["", *(f"{plan.name}: {plan.settings}" for plan in comparison.plans)]
    if "fitting" in comparison.demands and not comparison.proposed:
        lines.append("No lengths are proposed: allow more graphs, or use fewer batch sizes.")
    lines.append(
        f"The file holds the first row's buckets, and {prompt_graphs(limits)} for prompts."
    )
    return "\n".join(lines)


def report_data(comparison: Comparison, limits: Limits) -> dict[str, object]:
    padding = comparison.padding()
    return {
        "format": 1,
        "padding": "modelled",
        "limits": asdict(limits),
        "proposed": asdict(comparison.proposed) if comparison.proposed else None,
        "prompt_graphs": prompt_graphs(limits),
        "plans": [
            {
                "name": plan.name,
                "settings": plan.settings,
                "decode_graphs": len(plan.buckets),
                "padding": {label: asdict(each[plan.name]) for label, each in padding.items()},
                "buckets": plan.buckets,
            }
            for plan in comparison.plans
        ],
    }
