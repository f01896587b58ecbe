PYTHON ?= python3
BIN := .venv/bin
RUN := results/$(shell date +%Y%m%d-%H%M%S)

TRITON_VERSIONS := 3.6.0 3.9.0

.PHONY: sweep test test-integration lint audit soak test-gpu test-versions

# Flags for every sweep go in ARGS, as in: make sweep ARGS="--ranks 4"
sweep: .venv/installed
	$(BIN)/thinreduce sweep size --out $(RUN)/size.csv $(ARGS)
	$(BIN)/thinreduce sweep chunk --out $(RUN)/chunk.csv $(ARGS)
	$(BIN)/thinreduce sweep sm --out $(RUN)/sm.csv $(ARGS)
	$(BIN)/thinreduce sweep sm --chunk-bytes 32K,128K,512K --num-sm 1,4,16,32 --codec int8 -n 5 -w 1 \
		--out $(RUN)/chunk_by_sm.csv $(ARGS)
	@echo "Tables and figures are in $(RUN)"

test: .venv/installed
	$(BIN)/pytest $(ARGS)

test-integration: .venv/installed
	$(BIN)/pytest -m integration $(ARGS)

audit: .venv/installed
	$(BIN)/pytest -m slow $(ARGS)

soak: .venv/installed
	$(BIN)/python experiments/soak.py $(ARGS)

test-gpu: .venv/installed
	$(BIN)/python experiments/gpu_report.py $(ARGS)

# Each other Triton goes in a folder of its own, which shadows the pinned one.
test-versions: $(TRITON_VERSIONS:%=.venv/triton-%/installed)
	@for version in $(TRITON_VERSIONS); do \
		export PYTHONPATH="$(CURDIR)/.venv/triton-$$version"; \
		$(BIN)/python -c "import triton; assert triton.__version__ == '$$version'; print('Triton $$version')" && \
		$(BIN)/pytest -q -m "not slow" tests/backend tests/kernels tests/evidence/test_audit.py $(ARGS) || exit 1; \
	done

.venv/triton-%/installed: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) triton==$*
	@touch $@

# The root is the package, so mypy looks at it through a link with the package's name.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && ln -s "$(CURDIR)" "$$folder/thinreduce" && cd "$$folder" && \
		"$(CURDIR)/$(BIN)/mypy" --config-file thinreduce/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" thinreduce

.venv/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e ".[dev]"
	@touch $@
