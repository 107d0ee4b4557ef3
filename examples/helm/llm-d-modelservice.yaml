# Values for llm-d-incubation/llm-d-modelservice's chart, rendered with its version 0.4.12.
# The chart runs `vllm serve` itself, so the policy is given as flags, not as a profile.
modelArtifacts:
  name: Qwen/Qwen2.5-7B-Instruct
  uri: hf://Qwen/Qwen2.5-7B-Instruct
  size: 40Gi
  labels:
    llm-d.ai/inference-serving: "true"
    llm-d.ai/model: chat
# Each replica both prefills and decodes, which is where the policy helps.
prefill: {create: false}
routing:
  proxy: {enabled: false}
decode:
  replicas: 2
  containers:
    - name: vllm
      image: registry.example.com/vllm-prefill:v0.24.0
      modelCommand: vllmServe
      mountModelVolume: true
      args:
        - --prefill-policy=adaptive
      # For a user id with no account, as on OpenShift.
      env:
        - {name: USER, value: vllm}
        - {name: HOME, value: /tmp}
      ports:
        - {containerPort: 8000}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 16Gi}
