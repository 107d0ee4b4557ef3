# vLLM's own router, from its published package, for compose/router.yaml.
ARG PYTHON_IMAGE=python:3.12-slim
FROM ${PYTHON_IMAGE}
RUN python3 -m pip install --no-cache-dir vllm-router==0.1.17
USER 2000:0
ENTRYPOINT ["vllm-router"]
