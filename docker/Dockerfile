# An official vLLM image with the scheduler patched. Build from the repository root.
ARG BASE_IMAGE=vllm/vllm-openai:v0.24.0-ubuntu2404
ARG TOOL_DIR=/opt/vllm-prefill

# Install the tool into its own folder, so that no package of the base changes. With --prefix,
# unlike --target, pip leaves out what the base already has.
FROM ${BASE_IMAGE} AS tool
ARG TOOL_DIR
ARG SOURCE_DIR=/tmp/vllm-prefill
COPY pyproject.toml README.md LICENSE docker/launcher.py ${SOURCE_DIR}/
COPY configs ${SOURCE_DIR}/configs
COPY patcher ${SOURCE_DIR}/patcher
# The requirement is a local folder, which has no version to pin.
# hadolint ignore=DL3013
RUN python3 -m pip install --no-cache-dir --prefix /tmp/prefix "${SOURCE_DIR}[analysis]" \
    && mkdir -p "${TOOL_DIR}/lib" \
    && find /tmp/prefix -type d -name '*-packages' -prune -exec cp -a {}/. "${TOOL_DIR}/lib" ';' \
    && install -D -m 755 "${SOURCE_DIR}/launcher.py" "${TOOL_DIR}/bin/vllm-prefill"

# Patch and check in one step, so that no layer holds an unchecked patch.
FROM ${BASE_IMAGE} AS patched
ARG TOOL_DIR
ARG BIN_DIR=/usr/local/bin
ARG ALLOW_UNTESTED=0
COPY --from=tool ${TOOL_DIR} ${TOOL_DIR}
RUN ln -s "${TOOL_DIR}/bin/vllm-prefill" "${BIN_DIR}/vllm-prefill" \
    && if [ "${ALLOW_UNTESTED}" = 1 ]; then vllm-prefill patch; else vllm-prefill patch --require-tested; fi \
    && vllm-prefill patch --check

FROM patched AS final
ARG BASE_IMAGE
ARG CACHE_DIR=/var/cache/vllm-prefill
ARG TRACE_DIR=/traces
# New volumes inherit these modes, so the server may run as any user, known to the base or not.
RUN install -d -m 3777 "${CACHE_DIR}/huggingface" "${CACHE_DIR}/vllm" "${TRACE_DIR}"
LABEL org.opencontainers.image.title="vllm-prefill" \
      org.opencontainers.image.description="vLLM with concurrent partial prefills" \
      org.opencontainers.image.version="0.3.0" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.base.name="${BASE_IMAGE}"
# The start period covers a first download and compile; the first success ends it.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m --retries=4 \
    CMD ["vllm-prefill", "health"]
ENTRYPOINT ["vllm-prefill", "serve"]
