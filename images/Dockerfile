# The image that every stage runs in. From the project's root:
#   docker build -f images/Dockerfile -t lorimer:0.1.0 .
FROM python:3.12-slim-bookworm

# Tasks run on this image's programs, so add here whatever yours need.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap git python3 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY components /source/components
COPY pipelines /source/pipelines
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -rf /source

# On the shared volume, so that a model or a harness is downloaded once for all stages.
ENV HF_HOME=/lorimer/huggingface LORIMER_CACHE=/lorimer/cache
