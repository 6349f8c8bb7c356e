PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: setup demo smoke test test-quick test-cluster test-compose test-slurm lint cluster bench clean

setup: .venv/.horovod

.venv/.packages: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv/.horovod: .venv/.packages gan_dist/install/patches.py
	$(BIN)/python -m gan_dist.install_horovod $(if $(and $(wildcard $@),$(filter %patches.py,$?)),--force)
	touch $@

demo: setup
	$(BIN)/horovodrun -np 4 python -m gan_dist.train $(ARGS)

# One CPU process, no launcher and no compiler: a few steps of each model.
smoke: .venv/.packages
	out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	for model in dcgan cyclegan biggan 'style-alae --image-size 8'; do \
		$(BIN)/python -m gan_dist.train --device cpu --steps 3 --out "$$out/$$model" --model $$model || exit; \
	done

test: setup
	$(PYTEST) $(ARGS)

test-quick: .venv/.packages
	$(PYTEST) -m 'not slow and not cluster' $(ARGS)

test-cluster: setup
	$(PYTEST) -m cluster $(ARGS)

test-compose:
	tests/scripts/compose.sh

test-slurm: setup
	tests/scripts/slurm.sh

lint: .venv/.packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run launch/* docker/*.sh tests/scripts/*.sh

cluster:
	docker/cluster.sh $(ARGS)

.venv-torch/.packages:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet torch==2.13.0 numpy
	touch $@

bench: setup .venv-torch/.packages
	$(BIN)/python benchmarks/speed.py $(ARGS)

clean:
	rm -rf .venv .venv-torch build *.egg-info
