# Values for vllm-project/production-stack's chart, rendered with its version 0.1.12.
# The chart runs `vllm serve` itself, so the policy is given as flags, not as a profile.
servingEngineSpec:
  modelSpec:
    - name: chat
      repository: registry.example.com/vllm-prefill
      tag: v0.24.0
      modelURL: Qwen/Qwen2.5-7B-Instruct
      replicaCount: 2
      requestCPU: 8
      requestMemory: 32Gi
      requestGPU: 1
      vllmConfig:
        # Without this the chart turns prefix caching off.
        enablePrefixCaching: true
        # Without this the chart mounts no shared memory. Add the host tier's size to shmSize.
        tensorParallelSize: 1
        extraArgs:
          - --prefill-policy=adaptive
      shmSize: 16Gi
