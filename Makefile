MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
CMAKE := $(if $(shell command -v cmake),,cmake)
export MODEL

.PHONY: .venv serve test test-fast lint bench soak test-deploy test-cluster test-models wheel gpu-check gpu-bundle python

# Serve MODEL: a hub repository, a GGUF file or a safetensors folder. ARGS adds flags.
serve: .venv
	@case "$$MODEL" in /*|.*|~*|*.gguf) flag=-m;; *) [ -e "$$MODEL" ] && flag=-m || flag=-hf;; esac; \
	exec $(BIN)/slotpool $$flag "$$MODEL" $(ARGS)

test: .venv
	$(BIN)/pytest -n 3 --dist loadfile --ignore tests/deploy $(ARGS)

# The tests that start no server and load no model.
test-fast: .venv
	$(BIN)/pytest -n 2 tests/protocol tests/docs tests/bench/test_report.py tests/bench/test_traces.py \
		$(addprefix tests/gateway/,chat config control generation http media pool routes/test_fold.py) \
		$(addprefix tests/worker/,media scheduling probe/test_placement.py probe/test_sizes.py slots/test_text.py) \
		$(addprefix --ignore tests/gateway/chat/,test_calls.py test_families.py test_leniency.py) $(ARGS)

# Needs the programs that .ci/run installs.
test-deploy: .venv
	$(BIN)/pytest tests/deploy $(ARGS)

# Starts Kubernetes in namespaces of its own, and tries the image and the chart there. Needs root.
test-cluster: .venv
	tests/cluster/prepare
	tests/cluster/sandbox $(BIN)/pytest tests/cluster -raP $(ARGS)

# Converts and serves real checkpoints. It adds the convert extra, with torch, to .venv.
test-models: .venv
	$(BIN)/pip install --quiet --constraint constraints.txt 'slotpool[convert]'
	$(BIN)/pytest tests/models $(ARGS)

# The first run compiles llama-server, the peer.
bench: .venv
	$(BIN)/python -m bench $(if $(filter file,$(origin MODEL)),,--model "$$MODEL") $(ARGS)

soak: .venv
	$(BIN)/python -m bench.soak $(ARGS)

# Wheels that install with no compiler, in dist. ARGS=--cuda adds the CUDA back end.
wheel: python
	@$(PYTHON) -m venv .wheel-tools
	@.wheel-tools/bin/pip install --quiet --disable-pip-version-check wheel $(CMAKE)
	@.wheel-tools/bin/python -m scripts.wheels $(ARGS)

# Builds, tests and measures on this machine's GPU, all in .gpu-check. See docs/gpu-check.md.
gpu-check: python
	@$(PYTHON) -m scripts.gpu_check $(ARGS)

gpu-bundle: python
	@$(PYTHON) -m scripts.gpu_check.bundle $(ARGS)

lint: .venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "slotpool needs Python 3.11 or later; set PYTHON")'

.venv: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard gateway/engines/*.py worker/engine/shim/*) | python
	$(PYTHON) -m venv .venv
	$(if $(CMAKE),$(BIN)/pip install --quiet cmake)
	@# pip would build the engine too, but without showing its progress.
	@$(BIN)/python -m scripts.native engine >/dev/null
	@bindings=$$($(BIN)/python -m scripts.native bindings) && echo "Installing the packages: about a minute." && \
	$(BIN)/pip install --quiet --no-deps --force-reinstall "$$bindings"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Where Python may not write bytecode, each of a server's processes would compile it anew.
	@$(BIN)/python -m compileall -q gateway protocol worker
	@touch $@
