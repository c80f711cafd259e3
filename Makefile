PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench

setup: .venv/installed

# torch goes first, so that no other package picks its version.
.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c requirements.txt torch
	$(BIN)/pip install --quiet -r requirements.txt -e ".[all]" "moto[server]"
	touch $@

demo: setup
	$(BIN)/raydata-loaders demo $(if $(DATA),"$(DATA)")

test: setup
	$(BIN)/pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/peers: .venv/installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --no-deps -r benchmarks/requirements.txt
	touch $@

bench: setup $(if $(PEERS),.venv/peers)
	$(BIN)/python -m benchmarks $(ARGS)
