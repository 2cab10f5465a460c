PYTHON ?= python3
SEEDS ?= 10000
FAULTS ?= 200
WORKERS ?= 3
BIN := .venv/bin
CONDA ?= micromamba
PRINT_PACKAGES_FOLDER := import sysconfig; print(sysconfig.get_path("purelib"))
QUICK_TESTS := tests/runtime/linux/test_linux_calls.py \
	$(addprefix tests/api/test_,starting.py task_calls.py task_errors.py actor_calls.py \
		actor_lifetimes.py cancelling.py generator_tasks.py references.py) \
	tests/runtime/serialization/test_own_classes.py \
	tests/tools/cli/test_command_line.py tests/runtime/node/runtime_envs/test_installed_packages.py \
	tests/runtime/net/test_tls.py tests/job_submission/test_job_client.py
SYSTEM_TESTS := $(wildcard $(addprefix tests/runtime/providers/test_,on_*.py over_ssh*.py)) \
	$(addprefix tests/faults/test_,chaos.py firewalls.py outages.py) tests/tools/dashboard/pages \
	tests/runtime/node/runtime_envs/test_installed_packages.py

.PHONY: demo test test-systems test-libraries test-conda lint simulate chaos bench clean

demo: .venv/.installed
	$(BIN)/shoal run examples/word_index.py

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(addprefix --ignore ,$(SYSTEM_TESTS))

# Shoal with other systems: Kubernetes, Slurm, sshd, Chromium, network namespaces, pip and uv.
test-systems: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(SYSTEM_TESTS)

# Ray's libraries on Shoal. Ray's package gets an environment of its own, so that the other tests
# keep running without it.
test-libraries: .venv-libraries/.installed
	tests/libraries/run

# The newest Python, in a build that lacks some of Linux's calls.
test-conda: .venv-conda/.installed
	.venv-conda/bin/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(QUICK_TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: .venv/.installed
	$(BIN)/python -m shoal.sim --seeds $(SEEDS)

chaos: .venv/.installed-dev
	SHOAL_CHAOS_FAULTS=$(FAULTS) $(BIN)/python -m pytest -s tests/faults/test_chaos.py

# Ray gets an environment of its own, so that the tests keep running without it.
bench: .venv-bench/.installed .venv-libraries/.installed
	benchmarks/isolated .venv-bench/bin/python benchmarks/versus.py
	benchmarks/isolated .venv-bench/bin/python benchmarks/utilities.py
	.venv-bench/bin/python benchmarks/footprint.py
	.venv-bench/bin/python benchmarks/recovery.py
	.venv-bench/bin/python benchmarks/fairness.py
	.venv-bench/bin/python benchmarks/scaling.py
	benchmarks/isolated .venv-bench/bin/python benchmarks/frames.py
	benchmarks/isolated .venv-libraries/bin/python benchmarks/real_work.py
	benchmarks/isolated .venv-libraries/bin/python benchmarks/libraries.py
	benchmarks/isolated .venv-libraries/bin/python benchmarks/remote.py

clean:
	rm -rf .venv .venv-bench .venv-conda .venv-libraries dist .hypothesis .mypy_cache .ruff_cache .import_linter_cache

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# It sees the packages of .venv behind its own, so that PyTorch is installed only once.
.venv-libraries/.installed: .venv/.installed-dev
	$(PYTHON) -m venv .venv-libraries
	$(BIN)/python -c '$(PRINT_PACKAGES_FOLDER)' \
		>"$$(.venv-libraries/bin/python -c '$(PRINT_PACKAGES_FOLDER)')/development.pth"
	.venv-libraries/bin/python -m pip install --quiet --no-warn-conflicts \
		--editable '.[data,train,serve,rllib]' daft dask flaml httpx polars
	touch $@

.venv-conda/.installed: pyproject.toml
	rm -rf .venv-conda
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.venv-conda" --channel conda-forge python pip
	.venv-conda/bin/python -m pip install --quiet --editable '.[envs]' \
		hypothesis numpy psutil pytest pytest-timeout pytest-xdist
	touch $@

.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable '.[joblib,pandas]' 'ray==2.61.*' numpy psutil
	touch $@
