# No knobs: vLLM runs with its own defaults.
format: 1
