# Every target sets up the environment that it needs. Only Python 3.10 or later, with venv, must be there already.
PYTHON ?= python3
# For development only: the package itself takes a range.
TORCH = torch==2.13.0
BIN = .venv/bin
INSTALL = $(BIN)/uv pip install --quiet --system-certs
# One thread for each worker, since workers that fight over cores run several times slower.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest --numprocesses auto --maxprocesses 4

.PHONY: demo test quick lint format bench matrix clean

demo: .venv/.ready
	$(BIN)/fastgrpo train

test: .venv/.ready .envs/triton-3.6/.ready
	$(call PYTEST,.venv)
	PYTHONPATH=$(CURDIR)/.envs/triton-3.6 $(call PYTEST,.venv) tests/kernels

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

# Older stacks. TRL is the oracle on the newest only, so the tests that need it are left out.
STACKS = oldest colab
oldest = transformers==4.48.3 peft==0.14.0 accelerate==1.3.0 datasets==3.2.0
colab = 'transformers==5.15.*' 'peft==0.20.*' 'triton==3.6.*'

matrix: $(STACKS:%=matrix-%)

matrix-%: .envs/%/.ready
	$(call PYTEST,.envs/$*) -m "not newest" --ignore tests/kernels --ignore tests/training/test_against_trl.py

.PRECIOUS: .envs/%/.ready
.envs/%/.ready: pyproject.toml Makefile | .venv/.ready
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(INSTALL) --python $(@D) --editable . --group test $($*)
	touch $@
