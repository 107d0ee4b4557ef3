# A derived name ends in the base's reference, whose registry port or digest no tag can hold.
/^vllm-prefill\//!b
s|:([0-9]+)/|-\1/|
s|(:[^/@]+)@sha256:(.{12}).*|\1-\2|
s|@sha256:(.{12}).*|:\1|
