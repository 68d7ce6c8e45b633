# Each target sets up what it needs, in a virtual environment. Override these on the command line.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -qq --disable-pip-version-check

.PHONY: demo test lint docs

demo: $(VENV)/.installed
	@$(BIN)/attnreg generate $(MODEL) --chat --max-new-tokens 64 \
		"What is the capital of France?" "In one sentence, what is a GPU?"

test: $(VENV)/.installed
	$(BIN)/pytest --quiet -rfE --numprocesses $(WORKERS) --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/attnreg matrix --built-in --check docs/support-matrix.md

docs: $(VENV)/.installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/python:
	@$(PYTHON) -m venv $(VENV)

# torch goes first, so that the project's lower bound does not fetch another build of it.
$(VENV)/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing $(TORCH) and attnreg in $(VENV); the first time takes a few minutes" >&2
	@$(INSTALL) $(TORCH)
	@$(INSTALL) --editable ".[hf,dev]"
	@touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	@$(INSTALL) --editable ".[docs]"
	@touch $@
