PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: setup setup-oldest demo test test-oldest test-oldest-clusters test-oldest-others lint bench rehearsal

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
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

setup-oldest: $(OLDEST)/installed

# It has only the old packages, and finds all others in .venv.
$(OLDEST)/installed: .venv/installed requirements-oldest.txt
	$(PYTHON) -m venv --clear --without-pip $(OLDEST)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(OLDEST)/bin/python $(SITE))/tested.pth"
	$(BIN)/pip --python $(OLDEST)/bin/python install --quiet --no-warn-conflicts -r requirements-oldest.txt
	touch $@

test-oldest: test-oldest-clusters test-oldest-others

test-oldest-clusters: setup-oldest
	$(OLDEST)/bin/python -m pytest -q -p no:cacheprovider tests/runtime/test_ray_engine.py tests/datasets/test_chain.py \
		tests/integrations/test_ray_train.py

# The cluster files name one version of Ray. Without a cluster, the trainers' tests use none of the old packages.
test-oldest-others: setup-oldest
	$(OLDEST)/bin/python -m pytest -q -p no:cacheprovider -m "not cluster" --ignore tests/test_cluster_files.py \
		--ignore tests/integrations

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torchvision lies apart: beside a torch for CPUs it cannot be imported, and takes transformers and Lightning with it.
.venv/peers: .venv/installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --no-deps -r benchmarks/requirements.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/torchvision torchvision==0.28.0
	touch $@

bench: setup $(if $(PEERS),.venv/peers)
	$(BIN)/python -m benchmarks $(ARGS)

rehearsal: setup
	$(BIN)/python -m benchmarks rehearsal $(ARGS)
