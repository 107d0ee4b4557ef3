# Serve on the official CPU image: docker compose -f compose.yaml -f compose/cpu.yaml up
services:
  vllm:
    image: ${IMAGE:-vllm-prefill/0.3.0/${BASE_IMAGE:-vllm/vllm-openai-cpu:v0.24.0}}
    build:
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai-cpu:v0.24.0}
    environment:
      MODEL: ${MODEL:-Qwen/Qwen2.5-0.5B-Instruct}
      # In GiB. Without it vLLM asks for nearly all of the host's memory.
      VLLM_CPU_KVCACHE_SPACE: ${VLLM_CPU_KVCACHE_SPACE:-4}
    # Lets vLLM bind its memory to a NUMA node.
    cap_add: [SYS_NICE]
    deploy: !reset null
  tune: &tool
    image: ${IMAGE:-vllm-prefill/0.3.0/${BASE_IMAGE:-vllm/vllm-openai-cpu:v0.24.0}}
    build:
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai-cpu:v0.24.0}
  compare: *tool
