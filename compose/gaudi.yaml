# Serve on Intel Gaudi: docker compose -f compose.yaml -f compose/gaudi.yaml up
# This has not been run on Gaudi hardware. See docs/gaudi.md.
services:
  vllm:
    image: &image ${IMAGE:-vllm-prefill/0.3.0/${BASE_IMAGE:-vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/vllm-0.24.0-ptupstream-2.11.0:latest}}
    build: &build
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/vllm-0.24.0-ptupstream-2.11.0:latest}
    runtime: habana
    environment:
      HABANA_VISIBLE_DEVICES: ${HABANA_VISIBLE_DEVICES:-all}
      # `serve` turns these into a bucket file, and keeps them from vLLM.
      VLLM_DECODE_SEQ_MIN:
      VLLM_DECODE_SEQ_MAX:
      VLLM_DECODE_SEQ_STEP:
      DECODE_BATCH_SIZES:
      KV_CACHE_TOKENS:
      # In their place: a file from `vllm-prefill buckets`, under /configs.
      VLLM_BUCKETING_FROM_FILE:
    # As in the plugin's own compose file.
    cap_add: [SYS_NICE]
    ipc: host
    shm_size: !reset null
    deploy: !reset null
  compare:
    image: *image
    build: *build
