# Every target sets up the environment that it needs. Only Python 3.11 or later, with venv, must be there already.
PYTHON ?= python3
# For development only: the package itself takes a range.
TORCH = torch==2.13.0
BIN = .venv/bin
INSTALL = $(BIN)/uv pip install --quiet --system-certs
# One thread for each worker, since workers that fight over cores run several times slower.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest --numprocesses auto --maxprocesses 4
# Takes an environment and a name for the results. The table of compatibility is made from those.
RECORDED = $(call PYTEST,$(1)) --junitxml $(1)/$(or $(2),results).xml
# It reads the GGUF files in the tests. Without micromamba to install it, those are skipped.
LLAMA_CPP = $(if $(shell command -v micromamba),.envs/llama.cpp/.ready)
# uv installs no bytecode. Without a cache of it, each process that a test starts would compile transformers again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(PATH):$(CURDIR)/.envs/llama.cpp/bin

.PHONY: demo test test-rest slowest newest triton-3.6 simulated lint format bench gpu-check gpu-wheels matrix latest \
	latest-libraries latest-vllm wheels-work ollama extras clean

demo: .venv/.ready
	$(BIN)/fastgrpo train --overwrite-output-dir

# The tests that tests/conftest.py marks as core, and the quick ones on a simulated T4.
test: .venv/.ready
	$(call RECORDED,.venv,results-core) -m core
	SIMULATED_GPU=75 $(call RECORDED,.venv,results-t4) tests/gpu tests/simulated_gpu -m "not one_card"

# What CI runs after `make test`. With the tests that are marked matrix_only, CI would take over 40 minutes.
test-rest: export PYTEST_ADDOPTS = -m "not matrix_only"
test-rest: .venv/.ready $(LLAMA_CPP)
	$(call RECORDED,.venv,results-rest) -m "not core and not matrix_only"
	$(MAKE) --jobs 2 --output-sync --keep-going simulated-75 simulated-90 simulated-70 package-wheel matrix-vllm-0.6.6 \
		.envs/vllm-0.36.0/.ready T4_MARKS="one_card and not matrix_only"
	$(MAKE) matrix-vllm-0.36.0

slowest:
	@$(BIN)/python tests/slowest.py $(wildcard .venv/results*.xml .envs/*/results.xml)

newest: .venv/.ready $(LLAMA_CPP)
	$(call RECORDED,.venv)

triton-3.6: .envs/triton-3.6/.ready
	PYTHONPATH=$(CURDIR)/.envs/triton-3.6 $(call PYTEST,.venv) tests/kernels

simulated: .venv/.ready
	$(MAKE) --jobs 2 --output-sync --keep-going simulated-75 simulated-90 simulated-70

simulated-75: .venv/.ready
	SIMULATED_GPU=75 $(call RECORDED,.venv,results-75) --numprocesses 0 tests/gpu tests/simulated_gpu -m "$(T4_MARKS)"

simulated-%: .venv/.ready
	SIMULATED_GPU=$* $(call RECORDED,.venv,results-$*) --numprocesses 0 tests/gpu -m "not one_card"

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.ready
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.ready
	$(BIN)/fastgrpo bench

# For a GPU machine without a network. It runs in $(PYTHON) as that is, and installs nothing.
GPU_RESULTS ?= gpu-results
GPU_MINUTES ?= 7.5
GPU_WHEELS ?= .gpu-wheels
# The first of its parts, which then names the next. tests/gpu_check/parts.py lists them.
gpu-check: gpu-check-paths

gpu-check-%:
	@$(PYTHON) $(if $(SIMULATED_GPU),-m tests.simulated_gpu $(SIMULATED_GPU)) -m tests.gpu_check --part=$* \
		--output="$(GPU_RESULTS)" --minutes=$(GPU_MINUTES) --wheels="$(GPU_WHEELS)" \
		--tests="$(GPU_TESTS)" --pytest-args="$(PYTEST_ARGS)" --bench-args="$(BENCH_ARGS)"

# The versions of Python and CUDA on that machine.
GPU_PYTHON ?= 3.12
GPU_CUDA ?= 13.0
gpu-wheels: .venv/.ready
	$(BIN)/python -m tests.gpu_check.wheels --folder="$(GPU_WHEELS)" --python-version=$(GPU_PYTHON) --cuda=$(GPU_CUDA)

clean:
	rm -rf .venv .envs .gpu-wheels

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) uv
	$(INSTALL) --python .venv --editable . --group dev $(TORCH)
	touch $@

.envs/triton-3.6/.ready: | .venv/.ready
	$(INSTALL) --python .venv --target $(@D) --no-deps 'triton==3.6.*'
	touch $@

.envs/llama.cpp/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge 'llama.cpp=*=cpu*'
	touch $@

.envs/ollama/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge 'ollama=*=cpu*'
	touch $@

# Older stacks, and each TRL and vLLM beside the libraries of its day. A vLLM gets the Triton that its torch pins.
STACKS = oldest colab
TRLS = 0.15.2 0.18.1 0.22.2 0.22.2-colab 0.29.1 1.20.0
DEEPSPEEDS = 0.16.3 0.16.4 0.20.3
VLLMS = 0.6.6 0.7.3 0.10.2 0.13.0 0.19.1 0.35.0 0.36.0
oldest = transformers==4.48.3 peft==0.14.0 accelerate==1.3.0 datasets==3.2.0
colab = 'transformers==5.15.*' 'peft==0.20.*' 'triton==3.6.*' 'torchao==0.10.*'
vllm-0.6.6 = $(oldest) 'pyarrow<21' triton==3.1.0
vllm-0.7.3 = transformers==4.49.0 peft==0.14.0 accelerate==1.4.0 datasets==3.3.2 'pyarrow<21' triton==3.1.0 trl==0.15.2
vllm-0.10.2 = transformers==4.56.2 peft==0.17.1 triton==3.4.0 trl==0.22.2
vllm-0.13.0 = transformers==4.57.6 peft==0.18.0 triton==3.5.0 trl==0.22.2
vllm-0.19.1 = transformers==4.57.6 peft==0.18.0 triton==3.6.0 trl==0.29.1
vllm-0.35.0 = triton==3.8.0 trl==1.20.0
vllm-0.36.0 = triton==3.8.0 trl==1.21.0
trl-0.15.2 = trl==0.15.2 $(oldest)
trl-0.18.1 = trl==0.18.1 transformers==4.52.4 peft==0.15.2 accelerate==1.7.0 datasets==3.6.0
trl-0.22.2 = trl==0.22.2 transformers==4.56.2 peft==0.17.1 accelerate==1.10.1 datasets==4.0.0
trl-0.29.1 = trl==0.29.1 jmespath transformers==5.3.0 peft==0.18.1 accelerate==1.13.0 datasets==4.8.3
trl-1.20.0 = trl==1.20.0
# What a notebook gets that pins TRL and takes Colab's transformers.
trl-0.22.2-colab = trl==0.22.2 $(colab)
deepspeed-0.16.3 = deepspeed==0.16.3 trl==0.14.0 $(oldest) setuptools
deepspeed-0.16.4 = deepspeed==0.16.4 trl==0.14.0 $(oldest) setuptools
deepspeed-0.20.3 = deepspeed==0.20.3 trl==1.21.0
# 0.19.1 has bitsandbytes built in, and gets the plugin to show that it does no harm.
WITH_PLUGIN = 0.19.1 0.35.0 0.36.0

matrix: newest simulated triton-3.6 $(STACKS:%=matrix-%) $(TRLS:%=matrix-trl-%) $(VLLMS:%=matrix-vllm-%) \
		$(DEEPSPEEDS:%=matrix-deepspeed-%) package-sdist package-git wheels-work ollama extras
	$(MAKE) docs/compatibility.md

docs/compatibility.md: $(wildcard .venv/results.xml .envs/*/results.xml)
	$(BIN)/python tests/compatibility.py $@ .venv \
		$(addprefix .envs/,$(STACKS) $(TRLS:%=trl-%) $(VLLMS:%=vllm-%) $(DEEPSPEEDS:%=deepspeed-%))

matrix-trl-%: .envs/trl-%/.ready
	$(call RECORDED,.envs/trl-$*) tests/with_trl

matrix-vllm-%: .envs/vllm-%/.ready
	$(call RECORDED,.envs/vllm-$*) tests/with_vllm

# Each test starts two processes of its own.
matrix-deepspeed-%: .envs/deepspeed-%/.ready
	$(call RECORDED,.envs/deepspeed-$*) --numprocesses 0 tests/with_deepspeed

# TRL is the oracle on the newest stack only.
matrix-%: .envs/%/.ready
	$(call RECORDED,.envs/$*) -m "not newest" --ignore tests/kernels --ignore tests/training/test_against_trl.py

# What `pip install` gives today, with no pin and past our own upper bounds. The environments are made anew each time.
latest:
	$(MAKE) --keep-going latest-libraries latest-vllm

latest-libraries: | .venv/.ready $(LLAMA_CPP)
	$(PYTHON) -m venv --clear .envs/latest
	.envs/latest/bin/pip install --quiet torch
	$(INSTALL) --python .envs/latest --refresh --editable . --group test --group optional trl
	$(call LIST_RELEASES,.envs/latest)
	$(call PYTEST,.envs/latest)

latest-vllm: | .venv/.ready
	$(call MAKE_VLLM_ENVIRONMENT,.envs/latest-vllm,vllm vllm-bnb-plugin --refresh,triton trl --refresh)
	$(call LIST_RELEASES,.envs/latest-vllm)
	$(call PYTEST,.envs/latest-vllm) tests/with_vllm

LIST_RELEASES = $(BIN)/uv pip list --quiet --python $(1) \
	| grep -E '^(torch|triton|transformers|peft|accelerate|bitsandbytes|datasets|trl|vllm) '

wheels-work: .venv/.ready
	$(call PYTEST,.venv) --numprocesses 0 tests/gpu_check/test_wheels.py

ollama: .venv/.ready .envs/ollama/.ready
	PATH=$(CURDIR)/.envs/ollama/bin:$$PATH $(call PYTEST,.venv) --numprocesses 0 tests/export/test_in_ollama.py

package-%: .venv/.ready
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/package.sh $*

# Each extra resolves, for the Pythons of Colab and Kaggle too.
extras: .venv/.ready
	for extra in vllm volta; do for python in 3.11 3.12 3.13; do \
		$(BIN)/uv pip compile --quiet --system-certs --extra $$extra --python-version $$python pyproject.toml \
			| grep -E '^(vllm|torch|transformers)[a-z-]*==' | xargs --no-run-if-empty echo $$extra $$python | grep . || exit 1; \
	done; done

.PRECIOUS: .envs/%/.ready .envs/vllm-%/.ready

.envs/%/.ready: pyproject.toml Makefile | .venv/.ready
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(INSTALL) --python $(@D) --editable . --group test $($*)
	touch $@

.envs/vllm-%/.ready: pyproject.toml Makefile | .venv/.ready
	$(call MAKE_VLLM_ENVIRONMENT,$(@D),vllm==$* $(if $(filter $*,$(WITH_PLUGIN)),vllm-bnb-plugin),$(vllm-$*))
	touch $@

# Takes a folder, vLLM and the other libraries. vLLM is the official wheel, without the CUDA libraries that it asks for.
define MAKE_VLLM_ENVIRONMENT
	$(PYTHON) -m venv $(if $(findstring latest,$(1)),--clear) $(1)
	$(1)/bin/pip install --quiet $(TORCH)
	$(INSTALL) --python $(1) --no-deps $(2)
	$(1)/bin/python -I tests/with_vllm/requirements.py > $(1)/requirements.txt
	$(INSTALL) --python $(1) --editable . --group test -r $(1)/requirements.txt ipykernel $(TORCH) $(3)
endef
