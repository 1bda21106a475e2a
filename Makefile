# Each target sets up .venv first, if that is needed.
#   make TARGET BASE_PYTHON=python3.12   builds .venv from another interpreter
#   make TARGET PYTHON=python            uses that environment as it is, and installs nothing
BASE_PYTHON ?= python3
NEWEST_PYTHON ?= 3.13
WORKERS ?= 2
CORE_TESTS := tests/bridge/test_jit.py tests/bridge/test_vmap.py tests/bridge/lowering/test_audit.py tests/bridge/lowering/emit/test_merging.py

ifeq ($(origin PYTHON),command line)
SETUP :=
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

HAS_GPU := nvidia-smi -L 2>/dev/null | grep -q '^GPU'
# These suites build their tensors on the CPU, so there the default device must be the CPU too.
NO_GPU := CUDA_VISIBLE_DEVICES= JAX_PLATFORMS=cpu

.PHONY: demo setup test lint docs tables test-slow test-long test-ops test-extras test-services test-h100 test-h100-recipes test-physics test-multiplayer test-newest-jax test-gpu test-oldest test-newest scores minatar bench bench-gpu check-gpu

demo: $(SETUP)
	$(PYTHON) -m tandemrl train dqn --env-id CartPole-v1 --jit
	@echo "To browse this run in MLflow: $(if $(SETUP),.venv/bin/tandemrl,$(PYTHON) -m tandemrl) ui"

setup: $(SETUP)

test: $(SETUP)
	$(NO_GPU) $(PYTHON) -m pytest -q -n $(WORKERS) --dist loadfile $(TESTS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	PYTHONPATH=src $(PYTHON) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

docs: $(SETUP)
	$(PYTHON) docs/build_site.py

tables: $(SETUP)
	$(PYTHON) benchmarks/tables.py

# Each overlay holds the packages of one group of tests, whose pins conflict with another's or with .venv's.
with_overlay = overlay=$$($(PYTHON) benchmarks/overlays.py $(1)) && PYTHONPATH=$$overlay$${PYTHONPATH:+:$$PYTHONPATH} $(NO_GPU) $(PYTHON) -m pytest -q -m ""

test-extras: $(SETUP)
	$(call with_overlay,gymnax) tests/jaxenvs/adapters/test_gymnax.py
	$(call with_overlay,suites) tests/jaxenvs/adapters/test_suites.py
	$(call with_overlay,suites) tests/jaxenvs/adapters/test_gymnax_style.py -k craftax
	$(call with_overlay,multiplayer) tests/jaxenvs/adapters/test_multiplayer.py
	$(call with_overlay,popgym) tests/jaxenvs/adapters/test_gymnax_style.py -k popgym
	$(call with_overlay,brax) tests/jaxenvs/adapters/test_physics.py -k brax
	$(call with_overlay,playground) tests/jaxenvs/adapters/test_physics.py -k playground
	$(call with_overlay,gymnasium-users) tests/bridge/envs/test_gymnasium_api.py tests/bridge/envs/test_host_envs.py -k "video or stable or mujoco"

test-slow: $(SETUP)
	$(NO_GPU) $(PYTHON) -m pytest -q -n $(WORKERS) --dist loadfile -m "slow and not long"

test-long: $(SETUP)
	$(NO_GPU) $(PYTHON) -m pytest -q -n $(WORKERS) --dist loadfile -m long

test-ops: $(SETUP)
	$(NO_GPU) $(PYTHON) tests/bridge/lowering/emit/sweep.py

test-services: $(SETUP)
	$(call with_overlay,services) tests/services
	$(call with_overlay,wandb) tests/services/test_wandb.py

test-h100: $(SETUP)
	export JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 && $(call with_overlay,cuda-compiler) -n $(WORKERS) -m "not long" tests/h100

test-h100-recipes: $(SETUP)
	export JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 PYTHONPATH=$$($(PYTHON) benchmarks/overlays.py playground)$${PYTHONPATH:+:$$PYTHONPATH} && \
	$(call with_overlay,cuda-compiler) -m long -rP tests/h100

test-physics: $(SETUP)
	$(call with_overlay,playground) tests/jaxenvs/adapters/test_physics.py -k "briefly or robots"

test-multiplayer: $(SETUP)
	$(call with_overlay,multiplayer) -n $(WORKERS) -m "not long" tests/jaxenvs/adapters/test_multiplayer.py

test-gpu: $(SETUP)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal -m gpu
	@if $(HAS_GPU); then $(PYTHON) -m tandemrl bench --device cuda --quick; \
	else echo "No NVIDIA GPU was found, so the rollout benchmark is skipped."; fi

# Each has an environment of its own, resolved from the ranges in pyproject.toml. uv finds or fetches its Python.
with_versions = uv=$$($(PYTHON) benchmarks/overlays.py uv)/bin/uv && \
	$$uv venv --quiet --allow-existing --python $(1) .peers/$@ && \
	$$uv pip install --quiet --python .peers/$@ --upgrade --resolution $(2) -r pyproject.toml --group test && \
	$(MAKE) $(3) PYTHON=$(CURDIR)/.peers/$@/bin/python

test-oldest: $(SETUP)
	$(call with_versions,3.11,lowest-direct,test test-slow)

test-newest: $(SETUP)
	$(call with_versions,$(NEWEST_PYTHON),highest,test test-slow)

test-newest-jax: $(SETUP)
	$(call with_versions,3.12,highest,test TESTS="$(CORE_TESTS)")

scores: $(SETUP)
	$(PYTHON) benchmarks/scores.py

minatar: $(SETUP)
	$(PYTHON) benchmarks/minatar_scores.py

bench: $(SETUP)
	$(PYTHON) benchmarks/compare.py

bench-gpu: $(SETUP)
	$(PYTHON) benchmarks/compare.py --gpu

check-gpu: $(SETUP)
	$(PYTHON) benchmarks/gpu_check.py

.venv/installed: requirements.txt pyproject.toml
	$(if $(filter Windows_NT,$(OS)),$(error On Windows, use WSL2: run `wsl --install`, and then make inside it))
	@test -x .venv/bin/pip || $(BASE_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	echo "tandemrl needs Python 3.11 or newer, which '$(BASE_PYTHON)' is not." \
	"Name one that is: make $(or $(MAKECMDGOALS),demo) BASE_PYTHON=python3.11" >&2; exit 1; }
	test -x .venv/bin/pip || $(BASE_PYTHON) -m venv .venv
	$(PYTHON) tools/install.py $(PIP_FLAGS)
	@touch $@
