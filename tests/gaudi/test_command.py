import json

import pytest

from patcher.cli.main import main
from tests.gaudi.helpers import EXAMPLE, read_file
from tests.launch.helpers import GAUDI_VARIABLES, ROOT, VARIABLES

AZURE = ROOT / "../shared/data/traces/azure_llm_2023_conv.csv"


@pytest.fixture
def buckets(capsys, monkeypatch):
    for name in VARIABLES | GAUDI_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        try:
            code = main(["buckets", *map(str, arguments)])
        except SystemExit as usage:
            code = usage.code
        return code, *capsys.readouterr()

    return run


def test_standard_output_is_the_file_alone(buckets):
    code, file, report = buckets(*EXAMPLE)
    prompts, decodes = read_file(file.splitlines())
    assert code == 0
    assert prompts
    assert [blocks for size, blocks in decodes if size == 1] == list(range(4, 13))
    assert "Modelled padding" in report


def test_flags_beat_variables(buckets):
    expected = buckets(*EXAMPLE, "--max-model-len=4096")
    assert expected == buckets(
        "--seq-max=1536",
        VLLM_DECODE_SEQ_MIN="0.5K",
        VLLM_DECODE_SEQ_MAX="9999",
        VLLM_DECODE_SEQ_STEP='"128"\r',
        DECODE_BATCH_SIZES="128, 8,1,8",
        MAX_MODEL_LEN="4K",
    )


def test_the_example_halves_the_defaults_padding_with_fewer_graphs(buckets):
    report = json.loads(buckets(*EXAMPLE, "--json")[1])
    ours, single, default = report["plans"]
    assert report["format"] == 1
    assert read_file(report["file"])[1] == list(map(tuple, ours["buckets"]))
    assert single["decode_graphs"] <= ours["decode_graphs"] <= default["decode_graphs"]
    assert ours["padding"]["even"]["blocks"] <= default["padding"]["even"]["blocks"] / 2


def test_a_file_is_replaced_only_on_request(buckets, tmp_path):
    path = tmp_path / "buckets.txt"
    path.write_text("mine")
    assert buckets(*EXAMPLE, "-o", path)[0] == 2
    assert path.read_text() == "mine"
    assert buckets(*EXAMPLE, "-o", path, "--force")[0] == 0
    assert path.read_text() == buckets(*EXAMPLE)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seq-step=0", "--seq-step (VLLM_DECODE_SEQ_STEP) is '0'"),
        ("--seq-step=-128", "is '-128'"),
        ("--seq-min=2K", "VLLM_DECODE_SEQ_MIN=2048 is above VLLM_DECODE_SEQ_MAX=1536"),
        ("--seq-max=128K --seq-step=1", "the limit is 2000"),
        ("--max-graphs=20", "34 decode graphs, and the limit is 20"),
        ("--max-graphs=2001", "at most 2000"),
        ("--max-model-len=1024", "is above MAX_MODEL_LEN=1024"),
        ("--max-num-seqs=64", "the batch size 128 is above MAX_NUM_SEQS=64"),
        ("--batch-sizes=1,,8", "between commas"),
        ("--block-size=0", "--block-size: expected a whole number above 0"),
        ("--hybrid", "has no effect here"),
        ("--kv-tokens=1000", "cannot hold one sequence"),
        ("--hold-out=100%", "must leave some requests"),
    ],
)
def test_bad_input_names_the_cause_and_writes_nothing(buckets, tmp_path, arguments, message):
    code, output, error = buckets(*EXAMPLE, *arguments.split(), "-o", tmp_path / "file")
    assert (code, output, list(tmp_path.iterdir())) == (2, "", [])
    assert message in error


def test_missing_lengths_are_named(buckets):
    assert "give a trace, or --seq-min" in buckets()[2]
    assert "also set VLLM_DECODE_SEQ_STEP" in buckets(*EXAMPLE[:2])[2]


def test_contiguous_paged_attention_is_refused(buckets):
    code, output, error = buckets(*EXAMPLE, VLLM_CONTIGUOUS_PA="True")
    assert (code, output) == (2, "")
    assert "VLLM_CONTIGUOUS_PA is on" in error


@pytest.mark.skipif(not AZURE.exists(), reason="the Azure trace is not in ../shared/data")
def test_a_trace_through_the_real_scheduler(buckets):
    arguments = (AZURE, "--limit=120", "--max-model-len=4096", "--max-graphs=40", "--json")
    code, output, notes = buckets(*arguments)
    assert code == 0
    assert "the last 30 of the requests" in notes
    assert "longer than the model" in notes
    report = json.loads(output)
    fitted, proposed, *_, default = report["plans"]
    assert len(read_file(report["file"])[1]) == fitted["decode_graphs"] <= 40
    for part in ("fitting", "held_out"):
        assert fitted["padding"][part]["blocks"] < default["padding"][part]["blocks"]
        assert fitted["padding"][part]["unwarmed"] == 0

    variables = dict(setting.split("=") for setting in proposed["settings"].split())
    file = buckets("--max-model-len=4096", **variables)[1]
    assert read_file(file.splitlines())[1] == list(map(tuple, proposed["buckets"]))


def test_the_manual_shows_the_examples_file(buckets):
    manual = (ROOT / "docs/gaudi.md").read_text()
    file = buckets(*EXAMPLE, "--max-model-len=16384", "--kv-tokens=420000")[1]
    assert "\n".join(line for line in file.splitlines() if not line.startswith("#")) in manual
