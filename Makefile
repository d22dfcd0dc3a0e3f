VENV ?= .venv
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin
CUDA_VENV = .venv-cuda
CUDA_TORCH = torch==2.14.1 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'

.PHONY: demo test lint standin test-standin

demo: $(VENV)/.installed
	$(BIN)/devcheck run ddp-hang

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

standin:
	$(MAKE) $(CUDA_VENV)/.installed VENV=$(CUDA_VENV) TORCH="$(CUDA_TORCH)"
	$(MAKE) -C standin -j2 PYTHON=../$(CUDA_VENV)/bin/python OUT=../$(CUDA_VENV)/standin

test-standin: standin
	$(CUDA_VENV)/bin/pytest --numprocesses 2 --dist loadfile -m 'standin or smoke' $(TESTS)

$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
