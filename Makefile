PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST_MODULE := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/python $(PYTEST_MODULE)
HAS_PYTHON := $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
NEED_PYTHON := $(HAS_PYTHON) || { echo 'error: Python 3.11 or later is needed, and $(PYTHON) is older or missing.' \
	'Install one, and name it as in PYTHON=python3.12.' >&2; exit 2; }
MACHINE := $(PYTHON) -m gan_dist.install.machine

# GPU=0 stays on the CPU, GPU=1 installs for GPUs that this machine lacks, and NCCL=0 uses them without nvcc.
GPUS := $(filter-out 0,$(if $(filter 0,$(GPU)),,$(shell PATH="$(PATH)"; $(HAS_PYTHON) && $(MACHINE) count-gpus)))
CUDA := $(filter-out 0,$(or $(GPU),$(GPUS)))
NCCL_FLAG := $(if $(CUDA),$(if $(filter 0,$(NCCL)),--no-nccl,--nccl))
DEVICE_FLAG := $(if $(GPUS),--device gpu,$(if $(filter 0,$(GPU)),--device cpu))
PATCHES := gan_dist/install/patches.py gan_dist/install/relay.py gan_dist/runtime/loopback.py gan_dist/runtime/seccomp.py

.PHONY: setup demo smoke test test-quick test-cluster test-compose test-slurm test-bare test-compiler test-cuda-image \
	lint coverage docs reference cluster bench rehearse clean
.NOTPARALLEL:

setup: .venv/.horovod$(NCCL_FLAG)

.venv/.packages: pyproject.toml constraints.txt
	@$(NEED_PYTHON)
	@$(MACHINE) check-venv
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv/.cuda: .venv/.packages
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[cuda]'
	touch $@

# The packages are no prerequisite, so that a missing tool is named before they are downloaded.
.venv/.horovod .venv/.horovod--nccl .venv/.horovod--no-nccl: pyproject.toml constraints.txt $(PATCHES)
	@$(NEED_PYTHON)
	@$(MACHINE) check-build $(if $(CUDA),--gpu) $(NCCL_FLAG)
	@$(MAKE) --no-print-directory $(if $(CUDA),.venv/.cuda,.venv/.packages)
	@rm -f .venv/.horovod--*
	$(BIN)/python -m gan_dist.install_horovod $(NCCL_FLAG) $(shell find $(PATCHES) -newer .venv/.horovod -printf --force -quit 2>/dev/null)
	@touch .venv/.horovod $@

demo: setup
	$(BIN)/horovodrun -np $(or $(GPUS),4) python -m gan_dist.train $(DEVICE_FLAG) $(ARGS)

# One CPU process, no launcher and no compiler: a few steps of each model. `projected` downloads its ResNet.
smoke: .venv/.packages
	out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	for model in dcgan cyclegan pix2pix biggan 'stylegan2 --image-size 8' 'r3gan --image-size 8' \
		'style-alae --image-size 8' projected cut 'autoencoder --lpips-weight 0' \
		'upscaler --perceptual-weight 0'; do \
		$(BIN)/python -m gan_dist.train --device cpu --steps 3 --out "$$out/$$model" --model $$model || exit; \
	done

# Tried at each `make test` until it works. Without a browser, one test is skipped.
.venv/.browser: | .venv/.packages
	tests/scripts/get_chromium.sh .venv && touch $@ || true

# The same for the S3 server, without which the tests of object storage are skipped.
.venv/.minio: | .venv/.packages
	tests/scripts/get_minio.sh .venv && touch $@ || true

test: setup .venv/.browser .venv/.minio
	$(PYTEST) $(ARGS)

test-quick: .venv/.packages
	$(PYTEST) -m 'not slow and not cluster' $(ARGS)

test-cluster: setup .venv/.minio
	$(PYTEST) -m cluster $(ARGS)

test-compose:
	tests/scripts/compose.sh

test-slurm: setup
	tests/scripts/slurm.sh

test-bare:
	tests/scripts/bare.sh $(ARGS)

test-compiler:
	tests/scripts/compiler.sh $(ARGS)

test-cuda-image:
	tests/scripts/cuda_image.sh

lint: .venv/.packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck -x .ci/run launch/*.sh launch/*.sbatch docker/*.sh tests/scripts/*.sh

coverage: setup .venv/.browser .venv/.minio
	$(BIN)/coverage erase
	$(BIN)/coverage run $(PYTEST_MODULE) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html
	$(BIN)/coverage report

reference: .venv/.packages
	$(BIN)/python docs/site/reference.py

docs: .venv/.packages
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo 'To read and search the manual: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site'

cluster:
	docker/cluster.sh $(ARGS)

.venv-torch/.packages:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet torch==2.13.0 numpy
	touch $@

bench: setup .venv-torch/.packages
	$(BIN)/python benchmarks/speed.py $(ARGS)

rehearse: .venv/.packages
	$(BIN)/python benchmarks/rehearse.py $(ARGS)

clean:
	rm -rf .venv .venv-torch build *.egg-info
