PYTHON ?= python3
FAULTS ?= 100
SEED ?= 0
BIN := .venv/bin

.PHONY: install demo demo-gui headless-shell test test-slow test-verl test-vllm test-transformers test-image test-gpu gpu-check test-cluster test-schedule soak pipelines docs images lint bench experiment sandbox browser screen

install: sandbox .venv/.installed

demo: install
	$(BIN)/lorimer run examples/quickstart.toml --out runs/quickstart

demo-gui: install headless-shell
	$(BIN)/pip install --quiet --no-deps miniwob==1.1.0
	test -d tasks/miniwob || $(BIN)/lorimer tasks import miniwob --page click-test --page focus-text --seeds 90 --out tasks/miniwob
	$(BIN)/lorimer run examples/gui.toml --out runs/gui

# Most tests use tiny models or wait for servers, so processes serve better than threads, even on two cores.
test: install browser screen
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder -m 'not slow$(if $(LONG),, and not long)'

test-slow: install browser screen
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow

test-verl: sandbox .venv-verl/.installed
	OMP_NUM_THREADS=1 .venv-verl/bin/pytest tests/verl_loop

# It runs without a network, so the chat templates are downloaded first.
test-vllm: install .venv-vllm/.installed
	PYTHONPATH=tests $(BIN)/python -c 'from support.models import chat_template_of; chat_template_of("qwen3")'
	OMP_NUM_THREADS=1 tests/vllm/offline.sh pytest -p no:cacheprovider tests/inference/test_contract.py tests/inference/test_routing.py::TestModelServer tests/vllm

# vLLM holds the CUDA image to an older transformers than constraints.txt pins. This puts that one first.
test-transformers: TESTS ?= tests/model tests/training
test-transformers: install .venv/image-transformers/.installed
	PYTHONPATH=$(CURDIR)/.venv/image-transformers OMP_NUM_THREADS=1 $(BIN)/pytest $(TESTS)

# Needs root. OPTIONS=--stand-in needs no registry.
test-image: .venv/.installed
	tests/image/run.sh $(OPTIONS)

test-gpu: sandbox .venv-gpu/.installed
	.venv-gpu/bin/pytest -o addopts=--import-mode=importlib tests/gpu

# The same tests and the benchmark, packed for a GPU machine without a network.
gpu-check: .venv/.installed
	tests/gpu/pack.sh dist/gpu-check.tar.gz

# Needs root. ONLY=--no-stages leaves out the stage image, and the tests that run whole pipelines.
test-cluster: install
	tests/cluster/run.sh $(ONLY)

test-schedule: install
	tests/cluster/run.sh -k test_schedule.py

# Filling a disk and deleting pods need root, and are left out without it.
soak: install
	LORIMER_FAULTS=$(FAULTS) LORIMER_FAULT_SEED=$(SEED) OMP_NUM_THREADS=1 $(BIN)/pytest -s -m slow tests/faults/test_soak.py
	@if [ "$$(id -u)" = 0 ]; then tests/cluster/run.sh -s -k test_deleted_pods.py; fi

pipelines: .venv/.installed
	$(BIN)/python -m lorimer.deploy.pipelines.shipped

docs: .venv/.installed
	$(BIN)/python -m lorimer.config.schema docs/reference/configuration.md docs/reference/sharing.md

images: .venv/.installed
	@test -n "$(REGISTRY)" || { echo "Name a registry, like: make images REGISTRY=registry.example.com/team" >&2; exit 2; }
	$(BIN)/python images/build.py $(REGISTRY) $(if $(HARNESSES),--harness $(HARNESSES)) $(OPTIONS)

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: NAME ?= step
bench: install
	@test -f benchmarks/$(NAME)/__main__.py || { echo "There is no benchmark '$(NAME)'. Try NAME=step." >&2; exit 2; }
	@$(BIN)/python -m benchmarks.$(NAME)

experiment: install
	@$(BIN)/python -m experiments $(NAME) $(OPTIONS)

sandbox:
	@sh scripts/install-program.sh bwrap bubblewrap "Lorimer's sandbox"

# Without it, those tests are skipped.
browser:
	@sh scripts/install-program.sh chromium chromium "Testing the report" || true

# A package of fonts has no program to look for, so it comes with the browser.
headless-shell:
	@sh scripts/install-program.sh chromium-headless-shell "chromium-headless-shell fonts-liberation" "A task's browser" || true

# The tests of screens need these, and no text task does.
screen: headless-shell
	@sh scripts/install-program.sh Xvfb xvfb "Testing screens" || true
	@sh scripts/install-program.sh xdotool xdotool "Testing screens" || true

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Lorimer needs Python 3.11 or later. Name one, like: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

.venv/image-transformers/.installed: images/cuda-requirements.txt | .venv/.installed
	rm -rf $(@D)
	$(BIN)/pip install --no-deps --target $(@D) $$(grep '^transformers==' $<)
	@touch $@

# veRL needs an older transformers than constraints.txt pins.
.venv-verl/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-verl
	.venv-verl/bin/pip install torch==2.13.0 transformers==5.9.0 --editable '.[dev,verl]'
	@touch $@

# A third party's build of vLLM for CPUs, for tests alone.
.venv-vllm/.installed: images/cuda-requirements.txt tests/vllm/install.sh tests/vllm/requirements.txt
	$(PYTHON) -m venv --clear .venv-vllm
	tests/vllm/install.sh .venv-vllm
	@touch $@

# The CUDA image's versions, with vLLM.
.venv-gpu/.installed: pyproject.toml images/cuda-requirements.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --no-deps --requirement images/cuda-requirements.txt --editable .
	.venv-gpu/bin/pip install hypothesis pytest
	@touch $@
