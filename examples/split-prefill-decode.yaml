# Prefill on GPU 0 and decode on GPU 1, joined by NIXL, behind vllm-router:
#   docker compose -f compose.yaml -f examples/split-prefill-decode.yaml up
# Settings in .env reach both servers. Each needs its own only where they differ below.
services:
  router:
    build: &small-image
      context: .
      dockerfile: docker/router.Dockerfile
    command: >-
      --host 0.0.0.0 --port ${PORT:-8000}
      --worker-startup-check-interval 2 --worker-startup-timeout-secs 1800
      --vllm-pd-disaggregation --kv-connector nixl
      --prefill http://vllm:${PORT:-8000} --decode http://decode:${PORT:-8000}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}:${PORT:-8000}
    depends_on:
      vllm: {condition: service_healthy}
      decode: {condition: service_healthy}
    init: true
    restart: ${RESTART_POLICY:-unless-stopped}
    stop_grace_period: 30s${SHUTDOWN_TIMEOUT:-60}s
  # NIXL copies between GPUs only if both nodes share a PID namespace and see both GPUs. Otherwise
  # it uses TCP without a word. This idle container owns the namespace, so that either node can
  # restart without killing the other.
  pid-namespace:
    build: *small-image
    entrypoint: [sleep, infinity]
    init: true
    network_mode: none
    restart: ${RESTART_POLICY:-unless-stopped}
  # The prefill node, where the policy orders the prompts, and refuses them under SHED_LATE.
  vllm:
    pid: service:pid-namespace
    environment:
      # vLLM takes the first ones.
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-0},${DECODE_GPUS:-1}
      # The name under which the other node reaches this one.
      VLLM_NIXL_SIDE_CHANNEL_HOST: vllm
      EXTRA_ARGS: >-
        ${EXTRA_ARGS:-}
        --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
    ports: !reset []
  decode:
    extends: {file: compose/replica.yaml, service: replica}
    pid: service:pid-namespace
    environment:
      CUDA_VISIBLE_DEVICES: ${DECODE_GPUS:-1},${PREFILL_GPUS:-0}
      VLLM_NIXL_SIDE_CHANNEL_HOST: decode
      EXTRA_ARGS: >-
        ${EXTRA_ARGS:-}
        --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
