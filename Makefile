PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
READY := .venv/.installed
# DALI exists only for Linux. Elsewhere, Pillow decodes.
EXTRAS := dev,onnx,cloud$(if $(filter Linux,$(shell uname -s)),$(shell echo ,dali-cuda13))
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-install test-oldest test-gpu lint docs lock

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

demo: $(READY)
	$(BIN)/python -m winnow.trainer.cli.demo

test: $(READY)
	$(BIN)/pytest -m 'not install' --numprocesses $(WORKERS) --dist worksteal

# Builds the wheel and installs it in fresh environments, which takes minutes.
test-install: $(READY)
	$(BIN)/pytest -m install

# Needs micromamba, for the Pythons.
test-oldest: $(READY)
	bash .ci/train-on-oldest

test-gpu: $(READY)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks speed.training

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m winnow.trainer.recipes.reference > docs/settings.md
	$(BIN)/python -m winnow.trainer.cli.k8s_examples k8s

# Keeps the versions that are locked already. Delete the file first to move to the newest.
lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --extra cloud --extra dali-cuda13 --python-version 3.11 \
		--python-platform x86_64-manylinux_2_36 --no-annotate --custom-compile-command 'make lock' \
		--quiet --output-file image-constraints.txt
