# This image runs the trainer and the vLLM server. CUDA's libraries come with torch, and the driver from the node.
# They are those of CUDA 13, which needs NVIDIA driver 580 or later. `make test-image` tests this file.
FROM python:3.11.14-slim-bookworm
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Triton and torch.compile need a compiler when a kernel is first used. Their caches go in the home and in /tmp.
# CUDA_HOME stays unset: pip's nvcc is not a whole toolkit, and without one vLLM uses kernels that need none.
# NCCL uses InfiniBand or RoCE only if it finds libibverbs and the card's provider.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --gid 0 --create-home lorimer && chmod g+rwx /home/lorimer
COPY images/cuda-requirements.txt /source/
RUN python -m venv /opt/lorimer && /opt/lorimer/bin/pip install --no-deps --requirement /source/cuda-requirements.txt

COPY pyproject.toml README.md /source/
COPY examples /source/examples
COPY components /source/components
COPY pipelines /source/pipelines
COPY src /source/src
RUN /opt/lorimer/bin/pip install --no-deps /source && rm -rf /source
ENV PATH=/opt/lorimer/bin:/usr/local/nvidia/bin:/usr/local/bin:/usr/bin:/bin HOME=/home/lorimer USER=lorimer \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/lorimer
# transformers hides a failed import of fla, and would train Qwen3.5 without its kernels.
RUN pip check && HOME=/tmp/home python -c "import lorimer.training.trainer, vllm.entrypoints.cli.serve, fla.ops.gated_delta_rule" \
    && rm -rf /tmp/home /tmp/torchinductor_lorimer
