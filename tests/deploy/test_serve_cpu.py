"""`make serve-cpu` reads the variables as Compose does."""

import pytest

from benchmarks.server.on_cpu import variables_in
from patcher.serve.launch.plan import plan_launch
from tests.deploy.test_compose import CPU, container_environ, render


@pytest.mark.parametrize(
    ("env_file", "shell"),
    [
        ("", {"TRIAL_MINUTES": "5"}),
        (
            "PROFILE=/configs/mixed.yaml\nMAX_NUM_SEQS=4\nVLLM_DECODE_SEQ_MIN=512\n",
            {"MAX_NUM_SEQS": "8"},
        ),
        ("RECORD_TRACE=/traces/a\nTENANT_HEADER=x-team\nMODEL=\nPORT=9000\n", {"PORT": "9001"}),
    ],
)
def test_it_serves_what_compose_would(project, env_file, shell):
    def settings(environ):
        return plan_launch([], environ).settings.values()

    (project / ".env").write_text(env_file)
    in_container = {
        name: value.replace("/configs", f"{project}/configs").replace(
            "/traces", f"{project}/build/traces"
        )
        for name, value in container_environ(render(project, *CPU, **shell)).items()
    }
    expected, found = settings(in_container), settings(variables_in(project, shell))
    assert found["model"].endswith("135M-Instruct")
    assert {"port": 8000} | found == expected | {"model": found["model"]}
