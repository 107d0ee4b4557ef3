# Replicas behind vllm-router: docker compose -f compose.yaml -f compose/router.yaml up
# Two replicas, on GPUs 0 and 1. Each of REPLICA_3_GPUS to REPLICA_8_GPUS that is set adds one.
services:
  router:
    build:
      context: .
      dockerfile: docker/router.Dockerfile
    # A sticky policy retries on the same replica unless its breaker is open, so one refusal
    # opens it. It closes again after a second.
    command: >-
      --host 0.0.0.0 --port ${PORT:-8000}
      --policy ${ROUTER_POLICY:-cache_aware}
      --cb-failure-threshold 1 --cb-success-threshold 1 --cb-timeout-duration-secs 1
      --health-check-interval-secs 5
      --worker-startup-check-interval 2 --worker-startup-timeout-secs 1800
      --worker-urls http://vllm:${PORT:-8000} http://vllm-2:${PORT:-8000}
      ${REPLICA_3_GPUS:+http://vllm-3:${PORT:-8000}}
      ${REPLICA_4_GPUS:+http://vllm-4:${PORT:-8000}}
      ${REPLICA_5_GPUS:+http://vllm-5:${PORT:-8000}}
      ${REPLICA_6_GPUS:+http://vllm-6:${PORT:-8000}}
      ${REPLICA_7_GPUS:+http://vllm-7:${PORT:-8000}}
      ${REPLICA_8_GPUS:+http://vllm-8:${PORT:-8000}}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}:${PORT:-8000}
    depends_on:
      vllm: {condition: service_healthy}
      vllm-2: {condition: service_healthy}
    init: true
    restart: ${RESTART_POLICY:-unless-stopped}
    stop_grace_period: 30s${SHUTDOWN_TIMEOUT:-60}s
    logging:
      driver: local
  vllm:
    environment:
      CUDA_VISIBLE_DEVICES: ${REPLICA_1_GPUS:-0}
    ports: !reset []
  vllm-2:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_2_GPUS:-1}"}
  vllm-3:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_3_GPUS:-}"}
    scale: 0${REPLICA_3_GPUS:+1}
  vllm-4:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_4_GPUS:-}"}
    scale: 0${REPLICA_4_GPUS:+1}
  vllm-5:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_5_GPUS:-}"}
    scale: 0${REPLICA_5_GPUS:+1}
  vllm-6:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_6_GPUS:-}"}
    scale: 0${REPLICA_6_GPUS:+1}
  vllm-7:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_7_GPUS:-}"}
    scale: 0${REPLICA_7_GPUS:+1}
  vllm-8:
    extends: {file: compose/replica.yaml, service: replica}
    environment: {CUDA_VISIBLE_DEVICES: "${REPLICA_8_GPUS:-}"}
    scale: 0${REPLICA_8_GPUS:+1}
