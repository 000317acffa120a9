# Every target installs what it needs into .venv, except load-test, and gpu-check on a machine that has it all already.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo install tools serve test test-all lint chaos load-test bench gpu-check gpu-wheels stubs docs

demo: $(INSTALLED)
	@$(BIN)/python -m scripts.demo --model $(MODEL) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@

# Helm, a Kubernetes API server and the other programs without which the tests of deploy/ and examples/ are skipped.
tools: .tools/installed

.tools/installed: deploy/install-tools.sh examples/node/package.json | $(INSTALLED)
	rm -rf .tools
	deploy/install-tools.sh .tools $(BIN)/pip
	PATH="$(CURDIR)/.tools/bin:$$PATH" npm install --silent --no-audit --prefix examples/node
	@touch $@

serve: $(INSTALLED)
	$(BIN)/splitserve serve --model $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile -m "not slow" $(ARGS)

test-all: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/buf lint protos
	$(BIN)/python scripts/generate_stubs.py --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

chaos: $(INSTALLED)
	$(BIN)/python -m scripts.chaos --model $(MODEL) $(ARGS)

# The token goes through a pipe, since other users can read a command line.
GHZ = ghz
CONFIG = streams
TARGET = 127.0.0.1:50051
TLS = --insecure
load-test:
	@command -v $(firstword $(GHZ)) > /dev/null || { echo "$(GHZ) is not installed; see docs/ghz.md" >&2; exit 1; }
	@printf '{%s}' "$${SPLITSERVE_TOKEN:+\"authorization\": \"Bearer $${SPLITSERVE_TOKEN%%,*}\"}" | \
	$(GHZ) --config=deploy/ghz/$(CONFIG).json --metadata-file=/dev/stdin $(TLS) $(ARGS) $(TARGET)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.side_by_side --model $(MODEL) $(ARGS)

# The first Python on the PATH is used if its torch sees a GPU, so that this works offline.
gpu-check:
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) --no-print-directory install && python=$(BIN)/python; fi && $$python -m scripts.gpu_check $(ARGS)

# What an image with torch and transformers tends to lack, or to have too old for the stubs.
GPU_PYTHON_VERSION ?= 3.12
gpu-wheels: $(INSTALLED)
	rm -rf wheels
	$(BIN)/pip download --quiet --constraint constraints.txt --dest wheels --no-deps --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) \
		grpcio grpcio-health-checking grpcio-reflection protobuf llguidance msgspec prometheus-client xxhash

stubs: $(INSTALLED)
	$(BIN)/python scripts/generate_stubs.py

docs: $(INSTALLED)
	$(BIN)/python scripts/update_docs.py
