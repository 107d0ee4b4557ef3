import pytest

from patcher.cli.main import COMMANDS, main


# `serve` hands --help on to vLLM.
@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"serve"}))
def test_a_command_explains_itself(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: vllm-prefill {command}")
