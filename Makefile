PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLD_TRITON := .venv/triton-3.6.0

.PHONY: demo test test-old-triton test-install lint docs

demo: $(READY)
	$(BIN)/tokensieve prune perf/data/bunny.mp4 --ask "What animal is this?" \
		--backend triton --picture demo.png

test: $(READY)
	$(BIN)/pytest -n 2

# The oldest Triton that we support, ahead of the installed one on the path.
test-old-triton: $(OLD_TRITON)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(BIN)/pytest -n 2 tests/kernels tests/perf/test_proof.py

test-install: $(READY)
	bash .ci/test-install

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python -m tokensieve.perf.report docs/performance.md $(wildcard perf/results/*.json)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[prune,dev]"
	touch $@

$(OLD_TRITON): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0
