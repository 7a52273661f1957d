# Every target sets up .venv first. A torch 2.11 or newer that PYTHON already has is reused.
PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
TESTED := lightning==2.6.6 jsonargparse==4.54.0 transformers==5.27.1 peft==0.22.0 matplotlib==3.11.2 hjson==3.1.0 \
	webencodings==0.6.1
TESTED_TOOLS := lion-pytorch==0.2.5 bitsandbytes==0.51.0 torchao==0.18.0 pytest==9.2.0 pytest-xdist==3.9.0 \
	ruff==0.17.8 mypy==2.5.0 import-linter==2.18
TORCH_FOLDER := import importlib.metadata as m; d = m.distribution("torch"); \
	assert tuple(map(int, d.version.split(".")[:2])) >= (2, 11); print(d.locate_file(""))

.PHONY: demo test lint

demo: .venv/package
	$(BIN)/python examples/language_model.py

test: .venv/tools
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: .venv/tools
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache

.venv/torch:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -c '$(TORCH_FOLDER)' 2>/dev/null \
		|| $(PYTHON) -c '$(TORCH_FOLDER)' 2>/dev/null \
			>"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/reused-torch.pth" \
		|| $(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

.venv/package: .venv/torch Makefile pyproject.toml $(wildcard csrc/*) lightning_zero3/plugins/registration.py
	$(BIN)/python -m pip install --quiet $(TESTED) --editable '.[examples]'
	touch $@

.venv/tools: .venv/package
	$(BIN)/python -m pip install --quiet $(TESTED_TOOLS) pytest-timeout types-psutil
	touch $@
