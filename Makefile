BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
# Without uv on PATH, a private copy is installed. uv downloads Python if the machine lacks that version.
UV := $(or $(shell command -v uv),.uv/bin/uv)

# Compiling every library takes minutes. With BYTECODE="", Python compiles each module when it is first imported.
BYTECODE ?= --compile-bytecode

.PHONY: demo test install lock

demo: install
	$(BIN)/faceage run demo --model acgan
	$(BIN)/faceage run demo --model cyclegan
	@echo "To use the faceage command, activate the environment: source $(BIN)/activate"

# MARKS="" adds the slow tests, and those that need a browser, a download, LaTeX or root.
MARKS ?= not slow and not browser and not download and not latex and not traced
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "$(MARKS)" --numprocesses 2 --dist loadgroup

install: .venv/installed

# Updates constraints.txt to the latest release of every library.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --upgrade --universal --all-extras --no-annotate \
		--python-version $(PYTHON_VERSION) --custom-compile-command "make lock" --output-file constraints.txt

.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(BIN)/python -V 2>/dev/null | grep -qF " $(PYTHON_VERSION)." || $(UV) venv --quiet --clear --seed .venv
	$(UV) pip install --quiet --python $(BIN)/python $(BYTECODE) --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q components flows
	$(BIN)/faceage init >/dev/null
	touch $@

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv
