# docker compose run --rm tune TRACE ...: the server's image, with no GPU and no port.
services:
  tune: &tool
    # A service with a profile starts only when it is named.
    profiles: [tune]
    image: ${IMAGE:-vllm-prefill/0.3.0/${BASE_IMAGE:-vllm/vllm-openai:v0.24.0-ubuntu2404}}
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai:v0.24.0-ubuntu2404}
        ALLOW_UNTESTED: ${ALLOW_UNTESTED:-0}
    entrypoint: [vllm-prefill, tune]
    command: [--help]
    # The checkout, so that paths mean what they do on the host and .env is the server's.
    working_dir: /project
    volumes:
      - ..:/project
      - model-cache:/var/cache/vllm-prefill/huggingface
      - compile-cache:/var/cache/vllm-prefill/vllm
      - traces:/traces:ro
    # All of .env, for proxies, HF_*, NCCL_* and vLLM's own variables.
    env_file: [{path: ../.env, required: false}]
    environment:
      PREFILL_CACHE_DIR: /var/cache/vllm-prefill/vllm/simulator
      HF_HOME: /var/cache/vllm-prefill/huggingface
      # The CUDA image asks for every GPU where NVIDIA's runtime is Docker's default.
      NVIDIA_VISIBLE_DEVICES: void
      HF_TOKEN:
      # The current setting, where the shell overrides .env.
      PROFILE:
      MAX_NUM_BATCHED_TOKENS:
      MAX_NUM_SEQS:
      MAX_CUDAGRAPH_CAPTURE_SIZE:
      MAX_NUM_PARTIAL_PREFILLS:
      MAX_LONG_PARTIAL_PREFILLS:
      LONG_PREFILL_TOKEN_THRESHOLD:
      PREFILL_POLICY:
      TARGET_ITL_MS:
      KV_OFFLOAD_GIB:
      MAX_COLD_WAIT_S:
      TARGET_TTFT_MS:
      SHED_LATE:
      MIN_TARGET_TTFT_MS:
      MIN_TARGET_ITL_MS:
      TENANT_HEADER:
      TENANT_WEIGHTS:
      MAX_MODEL_LEN:
      EXTRA_ARGS:
    init: true
    healthcheck:
      disable: true
  # docker compose run --rm compare /traces: the verdict of a trial.
  compare:
    # Not `extends` with `!override`: Compose 2.40 then drops the profile, and `up` runs this.
    <<: *tool
    profiles: [compare]
    entrypoint: [vllm-prefill, compare]
