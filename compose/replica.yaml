# A further server behind router.yaml, from the image that the first one builds.
services:
  replica:
    extends: {file: gpu.yaml, service: server}
    # The first server downloads the model and fills the compile cache for all.
    depends_on:
      vllm: {condition: service_healthy}
