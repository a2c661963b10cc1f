# `make demo` sets up .venv. `make test` and `make lint` set up .venv-test, which also holds PyTorch.

PYTHON ?= python3
PYTHONS ?= 3.10 3.11 3.12 3.13 3.14 3.15

# cuda12 or cuda13, by the newest CUDA that the driver runs; empty without a GPU. Override with `make demo CUDA=`.
CUDA ?= $(shell nvidia-smi 2>/dev/null | awk -F 'CUDA (UMD )?Version: *' \
	'NF > 1 { major = int($$2); if (major >= 12) print major == 12 ? "cuda12" : "cuda13"; exit }')

# Tests of hangs mostly sleep, so there are more workers than cores. Each holds PyTorch, hence the cap.
WORKERS ?= $(shell cores=$$(nproc); echo $$((cores < 4 ? 2 * cores : 8)))

comma := ,
NATIVE := CMakeLists.txt $(shell find csrc -type f)
CXX_FILES = $(shell find csrc tests/native tests/recorder -name '*.h' -o -name '*.cc' -o -name '*.cpp' -o -name '*.hpp')
DEMO_STAMP := .venv/installed-$(or $(CUDA),cpu)
# The tests' PyTorch is built for CUDA 13, and cannot share an environment with the cuda12 extra.
TEST_CUDA := $(filter cuda13,$(CUDA))
TEST_STAMP := .venv-test/installed-$(or $(TEST_CUDA),cpu)

.PHONY: demo test lint names wheels clean

demo: $(DEMO_STAMP)
	.venv/bin/hangsafe run -- .venv/bin/python examples/digits.py
	.venv/bin/hangsafe run --on-hang kill -- .venv/bin/python examples/stuck_var.py; test $$? -eq 124

test: $(TEST_STAMP)
	PATH="$(CURDIR)/.venv-test/bin:$$PATH" .venv-test/bin/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(TEST_STAMP)
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/clang-format --dry-run --Werror $(CXX_FILES)
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache --no-logo

# After adding an op or another public name.
names: $(TEST_STAMP)
	.venv-test/bin/python -m tests.names

wheels:
	deploy/build-wheels $(PYTHONS)

clean:
	rm -rf .venv .venv-* build dist

$(DEMO_STAMP): pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --editable '.[demo$(if $(CUDA),$(comma)$(CUDA))]'
	touch $@

$(TEST_STAMP): pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/python -m pip install --editable '.[test,lint$(if $(TEST_CUDA),$(comma)$(TEST_CUDA))]'
	touch $@
