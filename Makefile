VENV ?= .venv
PYTHON ?= python3
TORCH ?= torch==2.16.0
BIN = $(VENV)/bin

.PHONY: demo test lint standin test-standin

demo: $(VENV)/.installed
	$(BIN)/devcheck run ddp-hang

test: $(VENV)/.installed
	$(BIN)/python -m compileall -q devcheck
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It needs torch's CUDA build, and the headers of the toolkit that came with that.
standin: $(VENV)/.installed
	$(BIN)/pip install --quiet 'cuda-toolkit[crt,cccl]'
	$(MAKE) -C standin -j2 PYTHON="$(abspath $(BIN))/python" OUT=../$(VENV)/standin

test-standin: standin
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m standin $(TESTS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
