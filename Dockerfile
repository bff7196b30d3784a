# vLLM's official image, with UCM: docker build -t vllm-with-ucm .
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

ARG EXTRAS=encryption,metrics,peers,s3,valkey
RUN --mount=type=bind,target=/tmp/ucm uv pip install --system --no-cache "/tmp/ucm[${EXTRAS}]"
