PYTHON ?= python3
BIN := .venv/bin
SAMPLE := --max-new-tokens 48 --temperature 0.7 --top-k 20 --seed 0

.PHONY: install demo test test-light test-arm lint

install: .venv/.installed-dev

.venv/.installed-%: pyproject.toml constraints.txt
	@echo "Installing Bypath's [$*] extra into .venv. The first time, this takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

demo: .venv/.installed-train
	rm -rf runs/demo
	$(BIN)/bypath compare --twin experts --size micro --tokens 2500000 --out runs/demo
	$(BIN)/bypath generate runs/demo/experts-0 $(SAMPLE) --prompt "This function returns a new list, and is used when the"
	$(BIN)/bypath generate runs/demo/experts-0 $(SAMPLE) --prompt "def __init__(self, name): self._name = name; self."

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# What a user gets from `pip install .`, in an environment of its own.
test-light:
	$(PYTHON) -m venv --clear build/light
	build/light/bin/pip install --quiet .
	build/light/bin/python tests/light_install.py

test-arm: install build/arm/ready
	BYPATH_ARM_ROOT=build/arm $(BIN)/pytest tests/backends/test_arm.py

build/arm/ready: tests/backends/arm_root.sh | install
	PATH="$(abspath $(BIN)):$$PATH" tests/backends/arm_root.sh build/arm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
