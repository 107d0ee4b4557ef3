import pytest

from patcher.errors import UserError
from patcher.serve.knobs.table import BUDGET, LONG_THRESHOLD, POLICY, SLOTS, TARGET_ITL


@pytest.mark.parametrize(
    ("knob", "text", "value"),
    [
        (BUDGET, "4096", 4096),
        (BUDGET, "4k", 4000),
        (BUDGET, "4K", 4096),
        (BUDGET, "1.5K", 1536),
        (BUDGET, "32.3k", 32300),
        (BUDGET, "1M", 1048576),
        (BUDGET, " 4096\r", 4096),
        (BUDGET, '"4K"\r\n', 4096),
        (BUDGET, "' 4096 '", 4096),
        (LONG_THRESHOLD, "0", 0),
        (POLICY, "Adaptive", "adaptive"),
        (TARGET_ITL, "12.5", 12.5),
    ],
)
def test_reads(knob, text, value):
    assert knob.parse(text, knob.variable) == value


@pytest.mark.parametrize(
    ("knob", "text"),
    [
        *((SLOTS, text) for text in ["two", "-1", "0", "1.5", "2 2", "'2", "²", "9" * 5000]),
        (BUDGET, "4KB"),
        (LONG_THRESHOLD, "-1"),
        (POLICY, "stock"),
        *((TARGET_ITL, text) for text in ["0", "-5", "nan", "inf", "50ms"]),
    ],
)
def test_refuses_with_the_variable_and_the_fix(knob, text):
    with pytest.raises(UserError, match=f"^{knob.variable} is .*; set it to "):
        knob.parse(text, knob.variable)
