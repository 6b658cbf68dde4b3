# This image runs every stage, and the Jobs that have no GPUs. `make images` builds it.
FROM python:3.11.14-slim-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# PyPI's torch brings 3 GB of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /source
COPY pyproject.toml constraints.txt ./
RUN python -m venv /opt/lorimer \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > needs.txt \
    && /opt/lorimer/bin/pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && /opt/lorimer/bin/pip install --constraint constraints.txt --requirement needs.txt \
    && cd /opt/lorimer/lib/python3.11/site-packages \
    && rm -rf torch/include torch/test pyarrow/include pyarrow/tests pandas/tests scipy/*/tests sklearn/*/tests

# The code is installed apart from its dependencies, so that a change to it makes one small layer.
# src/lorimer has links to components/ and pipelines/.
FROM build AS code
COPY README.md ./
COPY examples examples
COPY components components
COPY pipelines pipelines
COPY src src
RUN /opt/lorimer/bin/pip install --no-deps --ignore-installed --root /code .

FROM python:3.11.14-slim-bookworm
# git and ssh fetch tasks from a repository.
RUN apt-get update && apt-get install --yes --no-install-recommends git openssh-client && rm -rf /var/lib/apt/lists
RUN useradd --uid 1000 --gid 0 --create-home lorimer && chmod g+rwx /home/lorimer
COPY --from=build /opt/lorimer /opt/lorimer
COPY --from=code /code /
ENV PATH=/opt/lorimer/bin:/usr/local/bin:/usr/bin:/bin HOME=/home/lorimer USER=lorimer PYTHONUNBUFFERED=1
# The user is a number, because Kubernetes cannot tell from a name that a user is not root.
USER 1000
WORKDIR /home/lorimer
