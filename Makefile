# Each target does all its own set-up, in .venv. A torch that PYTHON already has is reused as it
# is; without one, TORCH is installed.
PYTHON ?= python3
TORCH ?= torch==2.13.0
OLDEST_PYTHON ?= python3.10
JOBS ?= 2
VLLM_ENV ?= build/vllm-env

BIN := .venv/bin
PREPARE := $(PYTHON) scripts/prepare_venv.py --torch '$(TORCH)'

# Set-up compiles no bytecode, so without a cache each start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-installs test-oldest test-hip7 test-quark test-vllm benchmarks host-time main-loops objects clean

# The main job with no GPU: our quantizer, then aiter's 32x128 object, both on the emulator.
run: .venv/run.stamp
	$(BIN)/f4gemm launch 32x128 -m 16 -n 2112 -k 7168 --backend emulator

test: lint
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadgroup $(PYTEST_ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The README's job after pip has installed the wheel, the sdist and a git URL, each afresh.
test-installs: .venv/dev.stamp
	$(BIN)/pytest -m downloads tests/release

# The oldest Python, and the oldest release of each dependency, that pyproject.toml admits.
test-oldest:
	OMP_NUM_THREADS=1 sh tests/release/oldest.sh $(OLDEST_PYTHON) $(PYTEST_ARGS)

# The HIP driver against the oldest hip-python that is supported.
test-hip7: .venv/dev.stamp
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/hip7 'hip-python==7.0.*'
	PYTHONPATH=build/hip7 $(BIN)/pytest tests/launcher/test_hip_driver.py

# The plugin in real vLLM engines and servers on the CPU. vLLM gets an environment of its own.
test-vllm: $(VLLM_ENV)/installed.stamp
	$(VLLM_ENV)/bin/pytest tests/vllm_plugin $(PYTEST_ARGS)

# AMD Quark reads what `f4gemm convert` writes. It has an environment of its own.
test-quark:
	$(PYTHON) -m venv build/quark
	build/quark/bin/pip install --quiet '$(TORCH)' amd-quark==0.13 pytest --editable '.[transformers]'
	build/quark/bin/pytest -m downloads tests/tools/test_convert_command.py

# Budgets for work on the CPU, which a busy machine can miss.
benchmarks: .venv/dev.stamp
	$(BIN)/pytest benchmarks

# Host time per call, through hip-python and a runtime that does nothing.
host-time: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python benchmarks/host_time.py

# Our gfx950 main loops beside aiter's, as counts from the machine code.
main-loops: .venv/dev.stamp
	$(BIN)/python benchmarks/main_loops.py

# Rebuilds hsaco/built/ after a change to the Triton sources.
objects: .venv/dev.stamp
	$(BIN)/python -m f4gemm.gpus.cdna.source.build

clean:
	rm -rf .venv build dist .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

.venv/run.stamp: pyproject.toml scripts/prepare_venv.py
	$(PREPARE) aiter emulator cuda
	touch $@

.venv/dev.stamp: pyproject.toml scripts/prepare_venv.py
	$(PREPARE) dev
	touch $@ .venv/run.stamp

$(VLLM_ENV)/installed.stamp: pyproject.toml tests/vllm_plugin/install.py
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_ENV)/bin/python tests/vllm_plugin/install.py --torch '$(TORCH)'
	touch $@
