PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-arm lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	rm -rf runs/demo
	$(BIN)/bypath train --routing both --size tiny --minutes 2 --set compile=false --out runs/demo
	$(BIN)/bypath generate runs/demo --prompt "def " --temperature 0.7 --top-k 20 --seed 0
	$(BIN)/bypath eval runs/demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-arm: install build/arm/ready
	BYPATH_ARM_ROOT=build/arm $(BIN)/pytest tests/backends/test_arm.py

build/arm/ready: tests/backends/arm_root.sh | install
	PATH="$(abspath $(BIN)):$$PATH" tests/backends/arm_root.sh build/arm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
