# Every target sets up the environment that it needs. Only Python 3.10 or later, with venv, must be there already.
PYTHON ?= python3
# For development only: the package itself takes a range.
TORCH = torch==2.13.0
BIN = .venv/bin
INSTALL = $(BIN)/uv pip install --quiet --system-certs
# One thread for each worker, since workers that fight over cores run several times slower.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest --numprocesses auto --maxprocesses 4

.PHONY: demo test quick lint format bench matrix extras clean

demo: .venv/.ready
	$(BIN)/fastgrpo train

test: .venv/.ready .envs/triton-3.6/.ready
	$(call PYTEST,.venv)
	PYTHONPATH=$(CURDIR)/.envs/triton-3.6 $(call PYTEST,.venv) tests/kernels
	$(MAKE) matrix-vllm-0.6.6 matrix-vllm-0.35.0

quick: .venv/.ready
	$(call PYTEST,.venv) -m "not slow"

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

clean:
	rm -rf .venv .envs

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) uv
	$(INSTALL) --python .venv --editable . --group dev $(TORCH)
	touch $@

.envs/triton-3.6/.ready: | .venv/.ready
	$(INSTALL) --python .venv --target $(@D) --no-deps 'triton==3.6.*'
	touch $@

# Older stacks, and each vLLM beside the libraries of its day and the Triton that its torch pins.
STACKS = oldest colab
VLLMS = 0.6.6 0.7.3 0.10.2 0.13.0 0.19.1 0.35.0
oldest = transformers==4.48.3 peft==0.14.0 accelerate==1.3.0 datasets==3.2.0
colab = 'transformers==5.15.*' 'peft==0.20.*' 'triton==3.6.*'
vllm-0.6.6 = $(oldest) 'pyarrow<21' triton==3.1.0
vllm-0.7.3 = transformers==4.49.0 peft==0.14.0 accelerate==1.4.0 datasets==3.3.2 'pyarrow<21' triton==3.1.0
vllm-0.10.2 = transformers==4.56.2 peft==0.17.1 triton==3.4.0
vllm-0.13.0 = transformers==4.57.6 peft==0.18.0 triton==3.5.0
vllm-0.19.1 = transformers==4.57.6 peft==0.18.0 triton==3.6.0
vllm-0.35.0 = triton==3.8.0
# 0.19.1 has bitsandbytes built in, and gets the plugin to show that it does no harm.
WITH_PLUGIN = 0.19.1 0.35.0

matrix: $(STACKS:%=matrix-%) $(VLLMS:%=matrix-vllm-%) extras

matrix-vllm-%: .envs/vllm-%/.ready
	$(call PYTEST,.envs/vllm-$*) tests/with_vllm

# TRL is the oracle on the newest stack only.
matrix-%: .envs/%/.ready
	$(call PYTEST,.envs/$*) -m "not newest" --ignore tests/kernels --ignore tests/training/test_against_trl.py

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

# The official wheel, without the CUDA libraries that it asks for.
.envs/vllm-%/.ready: pyproject.toml Makefile | .venv/.ready
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(INSTALL) --python $(@D) --no-deps vllm==$* $(if $(filter $*,$(WITH_PLUGIN)),vllm-bnb-plugin)
	$(@D)/bin/python -I tests/with_vllm/requirements.py > $(@D)/requirements.txt
	$(INSTALL) --python $(@D) --editable . --group test -r $(@D)/requirements.txt ipykernel $(TORCH) $(vllm-$*)
	touch $@
