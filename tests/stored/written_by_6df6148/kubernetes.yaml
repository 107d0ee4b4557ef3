# From vllm-prefill, format 1. Copy these into a manifest or chart values.
replicas: 3
args:
- a/b
- --max-num-seqs
- '8'
- --prefill-policy
- adaptive
- --target-itl-ms
- '47.5'
- --kv-offloading-size
- '0.5'
- --max-cold-wait-s
- '20'
- --target-ttft-ms
- '900'
- --shed-late
- --min-target-ttft-ms
- '200'
- --min-target-itl-ms
- '15'
- --enable-prefix-caching
- --tensor-parallel-size
- '2'
- --max-model-len
- '4096'
routerPolicy: cache_aware
