"""What each tenant got in one run or several."""

from collections.abc import Mapping

from patcher.lab.report.text import MISSING, format_number, format_rate, format_share, format_table
from patcher.lab.results.summary import Group, Summary
from patcher.lab.workload.tenants import MOST_SHOWN


def format_tenants(summaries: Mapping[str, Summary]) -> list[str]:
    """Paragraphs, of which there are none without tenants."""
    if not (count := max(summary["tenant_count"] for summary in summaries.values())):
        return []
    header, *rows = tenant_rows(summaries)
    cut = f"The {MOST_SHOWN} with the most requests are shown, of {count:,} tenants."
    return [format_table(header, rows, left=2), *([cut] if count > MOST_SHOWN else [])]


def tenant_rows(summaries: Mapping[str, Summary]) -> list[list[str]]:
    """A header, and a row for each tenant in each run. Columns that none knows are left out."""
    rows = [
        {"Tenant": tenant, "Run": run, **_cells(summary["tenants"][tenant])}
        for tenant in dict.fromkeys(name for s in summaries.values() for name in s["tenants"])
        for run, summary in summaries.items()
        if tenant in summary["tenants"]
    ]
    header = [title for first in rows[:1] for title in first]
    header[2:] = [title for title in header[2:] if any(row[title] != MISSING for row in rows)]
    return [header, *([row[title] for title in header] for row in rows)]


def _cells(group: Group) -> dict[str, str]:
    ttft, tpot = group["ttft_ms"], group["tpot_ms"]
    return {
        "Requests": format_number(group["requests"]),
        "Failed": format_number(group["failed"] or None),
        "Unfinished": format_number(group["unfinished"] or None),
        "Inside targets": format_share(group["inside_targets"]),
        "TTFT p50, ms": format_number(ttft["p50"] if ttft else None),
        "TTFT p95, ms": format_number(ttft["p95"] if ttft else None),
        "TPOT p95, ms": format_number(tpot["p95"] if tpot else None),
        "Requests/s": format_rate(group["requests_per_s"]),
    }
