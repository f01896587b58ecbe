PYTHON ?= python3
BIN := .venv/bin
RUN := results/$(shell date +%Y%m%d-%H%M%S)

.PHONY: sweep test lint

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
