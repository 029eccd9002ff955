PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TRITON ?= 3.6.0
OTHER_TRITON := .venv/triton-$(TRITON)
# The static figures depend on the compiler, so they are always taken with this version.
FIGURES_TRITON := 3.6.0
FIGURES := perf/results/static/sm_90.json
STATIC := PYTHONPATH=.venv/triton-$(FIGURES_TRITON) $(BIN)/python -m tokensieve bench --static
TRANSFORMERS ?= 5.17.0 5.19.0
OTHER_TRANSFORMERS := $(TRANSFORMERS:%=.venv/transformers-%)
VLLM ?= 0.36.0
VLLM_ENV := .venv/vllm-$(VLLM)
# vLLM's requirements that its tests do without: its own torch, and gigabytes of GPU kernels.
ONLY_FOR_SERVING := torch|nvidia|nvtx|pynv|flashinfer|tilelang|quack|tokenspeed|humming|apache-tvm|instanttensor|fastsafetensors
LMMS_EVAL ?= 0.7.3
LMMS_EVAL_ENV := .venv/lmms-eval-$(LMMS_EVAL)
# One thread a worker: with two each, they spend their time waiting for one another.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
ACTIONLINT := .venv/actionlint/bin/actionlint
# Python compiles what it imports, once. pip would compile every file, which takes minutes.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-triton test-transformers test-vllm test-install test-candidates
.PHONY: test-lmms-eval test-figures figures other-versions lint lint-workflow docs benchmark gpu-report

demo: $(READY)
	$(BIN)/tokensieve prune perf/data/bunny.mp4 --ask "What animal is this?" \
		--frames 4 --reuse --backend triton --picture demo.png

# With ALG=evs, it runs everything about that algorithm, the long tests included.
test: $(READY)
	$(PYTEST) $(if $(ALG),-k $(ALG),-m "not long")

test-long: $(READY)
	$(PYTEST) -m long

other-versions: $(OTHER_TRITON) $(OTHER_TRANSFORMERS)

# Another Triton, by default the oldest that we support, ahead of the installed one on the path.
test-triton: $(OTHER_TRITON)
	PYTHONPATH=$(abspath $(OTHER_TRITON)) $(PYTEST) -m "not slow" \
		tests/kernels tests/plans tests/*/test_kernels.py tests/*/test_compiles.py \
		tests/testing

# These folders shadow packages in .venv, whose pytest plugins may then not import.
test-transformers: $(OTHER_TRANSFORMERS)
	for folder in $(abspath $^); do \
		PYTHONPATH=$$folder $(PYTEST) --disable-plugin-autoload -p xdist -p hypothesispytest \
			-k 'test_transformers or the_processor' \
			tests/integrations/test_transformers*.py tests/cli/test_prune.py || exit; \
	done

test-vllm: $(READY) $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/python -m pytest tests/integrations/test_vllm.py

test-lmms-eval: $(READY) $(LMMS_EVAL_ENV)/.ready
	$(LMMS_EVAL_ENV)/bin/python -m pytest tests/integrations/test_lmms_eval.py

test-install: $(READY)
	bash .ci/test-install

test-candidates: $(READY)
	ALL_CANDIDATES=1 $(PYTEST) tests/kernels/test_candidates.py

test-figures: .venv/triton-$(FIGURES_TRITON)
	$(STATIC) --json .venv/figures.json > /dev/null
	$(BIN)/tokensieve compare $(FIGURES) .venv/figures.json

figures: .venv/triton-$(FIGURES_TRITON)
	$(STATIC) --json $(FIGURES) > /dev/null

benchmark: $(READY)
	$(BIN)/pytest tests/benchmarks --benchmark-columns=median,iqr,rounds $(ARGS)

# With the machine's own Python, and no install.
gpu-report:
	$(PYTHON) -m tokensieve gpu-report $(ARGS)

lint-workflow: $(ACTIONLINT)
	$(ACTIONLINT) .github/workflows/*.yml

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python -m docs.generator.pages

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[quality,diffusers,omnivoice,plot,dev]"
	touch $@

.venv/triton-%: | $(READY)
	$(INSTALL) --no-deps --target $@ triton==$*

$(OTHER_TRANSFORMERS): .venv/transformers-%: | $(READY)
	$(INSTALL) --no-warn-conflicts --target $@ transformers==$*

$(VLLM_ENV)/.ready: | $(READY)
	bash .ci/install-beside $(VLLM_ENV) vllm $(VLLM) '$(ONLY_FOR_SERVING)'
	touch $@

$(LMMS_EVAL_ENV)/.ready: | $(READY)
	bash .ci/install-beside $(LMMS_EVAL_ENV) lmms-eval $(LMMS_EVAL)
	$(LMMS_EVAL_ENV)/bin/pip install --quiet --no-warn-conflicts "filelock<4"
	touch $@

$(ACTIONLINT): | $(READY)
	micromamba create --quiet --yes --prefix $(abspath .venv/actionlint) --channel conda-forge actionlint
