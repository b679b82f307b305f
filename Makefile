PYTHON ?= python3
DEMO_TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DEMO_DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := .demo/$(notdir $(DEMO_TARGET))
PROMPT ?= Write a Python function that checks whether a number is prime.
export PROMPT
# The tests use these without a GPU. Where there are no wheels for them, those tests are skipped.
GPU_EXTRAS ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(COMMA)tensorrt-rtx$(COMMA)webgpu)
COMMA := ,
# What the drafters are compared with. Their own dependencies serve training on data sets, and pin other versions.
REFERENCES := dflash==0.1.0 speculators==0.9.0
# What pre-quantized checkpoints are written with. They patch torch and transformers, so they get a folder of their own.
QUANTIZERS := autoawq==0.2.9 gptqmodel==7.7.0 defuser device-smi logbar pillow pypcre threadpoolctl tokenicer

# Installing compiles the kernels.
BUILT_FROM := pyproject.toml setup.py version.py engines/kernels/compiler.py $(wildcard engines/kernels/*.[ch])

# The environment in use, or else the one that `make` built. The report installs nothing in either.
REPORT_PYTHON := $(or $(if $(VIRTUAL_ENV)$(filter-out file,$(origin PYTHON)),,$(wildcard .venv/bin/python)),$(PYTHON))

# With more threads, numpy's idle ones spin against the other worker. Files go in the order of their folders, so that
# the longest, which are in end_to_end, are not left for last.
PYTEST := OPENBLAS_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
MARKERS := not slow
test-all: MARKERS := not exhaustive
test-matrix: MARKERS :=
test-matrix: .venv/.platforms

.PHONY: demo test test-all test-matrix test-platforms lint wheels gpu-report

demo: $(DEMO)/manifest.json .venv/.runtime
	.venv/bin/python examples/compare.py $(DEMO) "$$PROMPT"

test test-all test-matrix: .venv/.references
	$(PYTEST) -m "$(MARKERS)"

# The checkout is the package, so mypy reads it through a link that has the package's name.
lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/foredraft" && cd "$$link" \
		&& "$(CURDIR)/.venv/bin/mypy" --strict --config-file foredraft/pyproject.toml \
			--cache-dir "$(CURDIR)/.mypy_cache" foredraft

wheels: .venv/.platforms
	.venv/bin/python platforms/wheels.py $(ARGS)

test-platforms: .venv/.platforms .venv/.runtime
	.venv/bin/python platforms/run_tests.py $(ARGS)

# For its flags: make gpu-report ARGS=--help
gpu-report:
	@PYTHONPATH="$(CURDIR)/benchmarks$${PYTHONPATH:+:$$PYTHONPATH}" exec "$(REPORT_PYTHON)" -m gpu_report $(ARGS)

$(DEMO)/manifest.json: | .venv/.runtime
	.venv/bin/foredraft export $(DEMO_TARGET) --draft $(DEMO_DRAFT) -o $(DEMO)

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("onnxruntime needs Python 3.11 or later: run `make PYTHON=python3.11 ...`. For JetPack 6, see docs/deployment.md.")'
	$(PYTHON) -m venv .venv

.venv/.runtime: $(BUILT_FROM) | .venv/bin/pip
	.venv/bin/pip install --quiet --editable ".[cpu,export]"
	touch $@

.venv/.dev: $(BUILT_FROM) | .venv/bin/pip
	.venv/bin/pip install --quiet --editable ".[cpu,export,serve,ray,vision,dev$(GPU_EXTRAS)]"
	touch .venv/.runtime $@

.venv/.platforms: | .venv/bin/pip
	.venv/bin/pip install --quiet build uv wheel ziglang
	touch $@

.venv/.references: .venv/.dev
	.venv/bin/pip install --quiet --no-deps $(REFERENCES)
	.venv/bin/pip install --quiet --no-deps --upgrade --target .venv/quantizers $(QUANTIZERS)
	touch $@
