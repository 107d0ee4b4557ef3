PYTHON ?= python3
VENV ?= .venv
VLLM ?= 0.36.0
EXAMPLES ?= 200
bin = $(VENV)/bin
ready = $(VENV)/.ready
gpu_venv = build/gpu-$(VLLM)

# Without bytecode, every import of vLLM takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help setup demo serve-cpu test test-server test-containers lint matrix properties faults regret bench bench-trial bench-speed bench-server bench-gpu

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 17

include docker/targets.mk

$(ready): pyproject.toml patcher/lab/engine/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(bin)/python -m pip install --quiet -e '.[dev]' -r patcher/lab/engine/requirements.txt
	@touch $@

setup: $(ready) ## Create .venv with the tool and vLLM's dependencies

demo: $(ready) ## Patch a copy of the official wheel, check it, and compare it with stock
	@$(bin)/python -m benchmarks.demo $(VLLM)

serve-cpu: $(ready) ## Serve a small model on this CPU, with Compose's variables; Ctrl-C stops it
	@exec $(bin)/python -m benchmarks.server.on_cpu $(ARGS)

test: $(ready) ## Run the tests that need no server
	$(bin)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		-m '$(or $(MARKS),not server) and not containers'

test-server: $(ready) ## Run the tests that start a whole vLLM server on the CPU
	$(bin)/python -m pytest tests/server -m '$(or $(MARKS),server)'

test-containers: $(ready) ## Build the image and serve from it, on this machine's Docker engine
	. tests/containers/tools.sh && $(bin)/python -m pytest tests/containers \
		-m 'containers$(if $(MARKS), and $(MARKS))' $(ARGS)

lint: $(ready) ## Run ruff and mypy
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy

matrix: $(ready) ## Patch, test and revert every release, or RELEASES=...
	$(bin)/python -m tests.matrix $(RELEASES)

properties: $(ready) ## Search EXAMPLES random scenarios on release VLLM
	$(bin)/python -m pytest tests/policy/on_vllm/search/test_properties.py \
		--vllm $(VLLM) --examples $(EXAMPLES)

faults: $(ready) ## Raise at 1,000 random points in our code, on the oldest and newest release
	for release in 0.24.0 0.36.0; do $(bin)/python -m pytest tests/policy/on_vllm/guard/test_fallback.py \
		-k any_line -q -rP --show-capture=stdout --vllm $$release --examples 1000 || exit 1; done

regret: $(ready) ## Check adaptive's bound against stock on 300 random set-ups, in modelled time
	$(bin)/python -m benchmarks.quality.regret $(ARGS)

bench: $(ready) ## Compare the policies with the best stock settings, in modelled time
	$(bin)/python -m benchmarks.quality.policies $(ARGS)

bench-trial: $(ready) ## Check the trial's verdicts against whole runs of each arm, in modelled time
	$(bin)/python -m benchmarks.quality.trial $(ARGS)

bench-speed: $(ready) ## Time the patcher, the scheduler and the simulator
	$(bin)/python -m benchmarks.speed.patching
	$(bin)/python -m benchmarks.speed.scheduler $(VLLM)
	$(bin)/python -m benchmarks.speed.crowd $(VLLM)
	$(bin)/python -m benchmarks.speed.guard $(VLLM)
	$(bin)/python -m benchmarks.speed.sessions
	$(bin)/python -m benchmarks.speed.recorder $(VLLM)
	$(bin)/python -m benchmarks.speed.simulator $(ARGS)

bench-server: $(ready) ## Compare the policies with stock on the CPU server, in real time
	$(bin)/python -m benchmarks.server cpu $(ARGS)

$(gpu_venv)/.ready: pyproject.toml
	@command -v nvidia-smi >/dev/null || { echo 'Found no NVIDIA GPU. `make bench-server` runs on the CPU.' >&2; exit 2; }
	$(PYTHON) -m venv $(gpu_venv)
	$(gpu_venv)/bin/python -m pip install --quiet vllm==$(VLLM) -e '.[analysis]'
	@touch $@

bench-gpu: $(gpu_venv)/.ready ## The same on a GPU, with release VLLM; ARGS=--help lists the options
	PATH="$(abspath $(gpu_venv))/bin:$$PATH" python -m benchmarks.server gpu $(ARGS)
