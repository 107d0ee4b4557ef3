"""An orderly stop of the official server."""

import pytest

from .official import MODEL, client_of, new_prompt, official_server

pytestmark = pytest.mark.server

WITH_THE_RACE = "0.32.0"
# Forces the race, which that release otherwise loses only now and then.
LATE_CANCEL = """
import time
from vllm.entrypoints.cli.main import main
from vllm.v1.engine import async_llm

cancel = async_llm.cancel_task_threadsafe
async_llm.cancel_task_threadsafe = lambda task: (time.sleep(0.5), cancel(task))
main()
"""


def test_it_is_not_logged_as_a_crash(tmp_path):
    (tmp_path / "late_cancel.py").write_text(LATE_CANCEL)
    flags = ["--shutdown-timeout", "10"]
    with (
        official_server(WITH_THE_RACE, tmp_path, flags, "late_cancel serve") as server,
        client_of(server.url) as client,
    ):
        body = {"model": MODEL, "prompt": new_prompt(10), "max_tokens": 2}
        client.post("/v1/completions", json=body).raise_for_status()
    assert "engine client stopped" in server.log
    assert "Traceback" not in server.log
