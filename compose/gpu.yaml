# The service behind ../compose.yaml. Settings are listed in ../.env.example.
services:
  # What every server has. Replicas extend this, as Compose 2.26 ignores `!reset` in such a file.
  server: &server
    image: ${IMAGE:-vllm-prefill/0.3.0/${BASE_IMAGE:-vllm/vllm-openai:v0.24.0-ubuntu2404}}
    # The name is local: nothing under it in a registry is ours.
    pull_policy: never
    # All of .env, for proxies, HF_*, NCCL_* and vLLM's own variables.
    env_file: [{path: ../.env, required: false}]
    environment:
      # Used when PROFILE is unset, unless P, L or T is set: those select trace-round1.
      PREFILL_DEFAULT_PROFILE: adaptive
      # Where a trial records when RECORD_TRACE is unset.
      PREFILL_TRIAL_FOLDER: /traces
      MODEL: ${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
      PORT: ${PORT:-8000}
      SHUTDOWN_TIMEOUT: ${SHUTDOWN_TIMEOUT:-60}
      HF_HOME: /var/cache/vllm-prefill/huggingface
      VLLM_CACHE_ROOT: /var/cache/vllm-prefill/vllm
      # Only gaudi.yaml lets these through.
      VLLM_DECODE_SEQ_MIN: ""
      VLLM_DECODE_SEQ_MAX: ""
      VLLM_DECODE_SEQ_STEP: ""
      DECODE_BATCH_SIZES: ""
      KV_CACHE_TOKENS: ""
      # These may also come from the shell.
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
      TRIAL_MINUTES:
      RECORD_TRACE:
      LIVE_PROFILE:
      MAX_MODEL_LEN:
      GPU_MEMORY_UTILIZATION:
      TENSOR_PARALLEL_SIZE:
      DATA_PARALLEL_SIZE:
      EXTRA_ARGS:
      VLLM_API_KEY:
      HF_TOKEN:
      VLLM_NO_USAGE_STATS:
    volumes:
      - model-cache:/var/cache/vllm-prefill/huggingface
      - compile-cache:/var/cache/vllm-prefill/vllm
      - traces:/traces
      # The folder, not its files: a mounted file would not show an editor's replacement.
      - ../configs:/configs:ro
    # vLLM's processes talk through shared memory, and newer releases keep the host tier there.
    # This is only a ceiling: what is not used costs nothing.
    shm_size: ${SHM_SIZE:-2048gb}
    init: true
    # Not on-failure: vLLM exits 0 when its engine dies.
    restart: ${RESTART_POLICY:-unless-stopped}
    # The parts of a duration add up: the drain, plus 30 seconds to exit.
    stop_grace_period: 30s${SHUTDOWN_TIMEOUT:-60}s
    logging:
      driver: local
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
  vllm:
    <<: *server
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai:v0.24.0-ubuntu2404}
        ALLOW_UNTESTED: ${ALLOW_UNTESTED:-0}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}:${PORT:-8000}
