# Each target sets up what it needs, in a virtual environment. Override these on the command line.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= 2
VLLM ?= vllm==0.35.0
VLLM_VENV ?= .venv-vllm

# The oldest releases that are tested. tests/test_versions.py holds these to attnreg's own table.
OLDEST_TORCH ?= torch==2.11.0
OLDEST := triton==3.6.0 transformers==5.17.0
# The doubles are compared with the source in these wheels, which are never installed.
VENDORS := flashinfer-python==0.7.8 torch-npu==2.11.0 torch-npu==2.14.0

# For each edit: the fastest tests of each package, which together stay under a minute on two cores.
QUICK := specs/test_modes.py specs/test_platforms.py specs/test_validation.py registry resolver \
	metadata/test_needs.py metadata/test_device_tables.py runtime/test_bad_input.py \
	runtime/test_modes.py runtime/test_recorded_driver.py runtime/test_runner.py \
	compile/test_partition.py hf/test_scheduler.py kit/test_reports.py bench matrix \
	cli/test_backends.py cli/test_explain.py backends/test_reference.py \
	backends/test_flashinfer_plugins.py compatibility/test_stored.py

BIN := $(VENV)/bin
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
VLLM_INSTALL := $(VLLM_VENV)/bin/python -m pip install -qq --disable-pip-version-check --no-compile
INSTALL := $(BIN)/python -m pip install -qq --disable-pip-version-check
DOWNLOAD := $(BIN)/python -m pip download -qq --disable-pip-version-check --dest .wheels \
	--no-deps --platform manylinux_2_28_x86_64 --python-version 3.11
PYTEST := $(BIN)/pytest --quiet -rfE --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo quick test test-oldest test-vllm wheels lint docs

demo: $(VENV)/.installed
	@$(BIN)/attnreg generate $(MODEL) --chat --max-new-tokens 64 \
		"What is the capital of France?" "In one sentence, what is a GPU?"

quick: $(VENV)/.installed
	$(PYTEST) $(addprefix tests/,$(QUICK))

test: $(VENV)/.installed wheels
	ATTNREG_NEEDS_WHEELS=1 $(PYTEST)

test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH="$(OLDEST_TORCH)" PINS="$(OLDEST)"

test-vllm: $(VLLM_VENV)/.installed
	ATTNREG_TEST_VLLM=1 $(VLLM_VENV)/bin/python -m pytest --quiet -rfE tests/vllm

wheels: | $(BIN)/python
	@for pin in $(VENDORS); do test -e .wheels/$$pin || { \
		$(DOWNLOAD) $$pin && touch .wheels/$$pin; } || exit; done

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
# Without the .pth file, Python in the folder above would import the clone's folder as `attnreg`.
$(VENV)/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing $(TORCH) and attnreg in $(VENV); the first time takes a few minutes" >&2
	@$(INSTALL) $(TORCH)
	@$(INSTALL) --editable ".[hf,dev]" $(PINS)
	@echo "$(CURDIR)" > "$$($(BIN)/python $(SITE_PACKAGES))/attnreg-clone.pth"
	@touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	@$(INSTALL) --editable ".[docs]"
	@touch $@

# vLLM's environment sees attnreg's, so torch is installed once, and the other tests see no vLLM.
$(VLLM_VENV)/.installed: tests/vllm/requirements.txt | $(VENV)/.installed
	@echo "Installing $(VLLM) in $(VLLM_VENV)" >&2
	@$(BIN)/python -m venv --clear --without-pip $(VLLM_VENV)
	@echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(VLLM_VENV)/bin/python $(SITE_PACKAGES))/attnreg-environment.pth"
	@$(VLLM_INSTALL) --requirement $<
	@$(VLLM_INSTALL) --no-deps $(VLLM)
	@touch $@
