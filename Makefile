PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# These names hold the version, so a .venv from another Python version is recreated.
PIP := $(BIN)/pip$(PYTHON_VERSION)
INSTALLED := .venv/.installed-$(PYTHON_VERSION)
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test test-unit lint venv lock seaweedfs sam

demo: $(INSTALLED)
	$(BIN)/raypipe demo --out demo

test: $(INSTALLED)-dev seaweedfs sam
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-unit: $(INSTALLED)-dev
	$(BIN)/pytest tests/unit

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

venv: $(PIP)

# Pins what is in .venv. To move to newer versions, first run: .venv/bin/pip install --upgrade --upgrade-strategy eager -e '.[dev]'
lock:
	{ echo '# The versions that the tests ran with, as constraints for pip. Made by `make lock`.'; \
	  $(PIP) list --format=freeze --exclude-editable --exclude pip --exclude setuptools; } > requirements.lock

$(PIP):
	@if $(PYTHON) -c 'import ensurepip, sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null; then \
	  $(PYTHON) -m venv --clear .venv; \
	elif command -v uv >/dev/null; then \
	  uv venv --clear --seed --python $(PYTHON_VERSION) .venv; \
	else \
	  echo "raypipe needs Python $(PYTHON_VERSION) with its venv module, and '$(PYTHON)' is missing or is not that." >&2; \
	  echo "Install Python $(PYTHON_VERSION) (Debian and Ubuntu: python$(PYTHON_VERSION)-venv), or install uv, which downloads it." >&2; \
	  exit 1; \
	fi

$(INSTALLED): pyproject.toml requirements.lock | $(PIP)
	$(PIP) install --quiet --constraint requirements.lock --editable .
	touch $@

$(INSTALLED)-dev: pyproject.toml requirements.lock | $(PIP)
	$(PIP) install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@ $(INSTALLED)

# The S3 server for the tests, from conda-forge.
seaweedfs:
ifeq ($(CONDA),)
	@command -v weed >/dev/null || echo "The S3 tests will be skipped: install micromamba or conda, or put SeaweedFS's weed on PATH."
else
	@command -v weed >/dev/null || $(CONDA) create --quiet --yes --prefix $(CURDIR)/.tools --override-channels --channel conda-forge seaweedfs
endif

# The weights that the tests of weak labels use.
sam: $(INSTALLED)-dev
	@$(BIN)/hf download --quiet facebook/sam2.1-hiera-tiny config.json model.safetensors >/dev/null || echo "The tests that need SAM's weights will be skipped."
