"""A progress bar on standard error, shown only in a terminal."""

from typing import Never

from patcher.extras import needs_analysis_extra

with needs_analysis_extra("showing progress"):
    from tqdm import tqdm


def progress_bar(total: int, unit: str) -> "tqdm[Never]":
    return tqdm(total=total, unit=f" {unit}", disable=None, leave=False)
