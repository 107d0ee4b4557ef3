# This file sits at the root because Compose reads .env beside the first compose file.
name: vllm-prefill

services:
  vllm:
    extends:
      file: compose/gpu.yaml
      service: vllm
  tune:
    extends:
      file: compose/tune.yaml
      service: tune
  compare:
    extends:
      file: compose/tune.yaml
      service: compare

volumes:
  model-cache:
  compile-cache:
  traces:
