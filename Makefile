VERSION := $(shell cat .python-version)
# The interpreter that .python-version names, or else a newer one. A version manager would refuse to run another
# version in this directory, hence the cd.
PROBE := -c 'import sys; sys.version_info >= (3, 14) or sys.exit(1); print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell python$(VERSION) $(PROBE) || (cd / && (python3 $(PROBE) || python3.15 $(PROBE))))
COST := Python 3.15 has no ONNX Runtime or Ray yet: encoders are slower on a CPU, and the setting ray is unavailable.
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP := $(BIN)/python -m pip install --quiet --no-compile --no-deps -r /dev/stdin
TORCH := '^(torch|triton|nvidia-|cuda-)'

# Modules are compiled on first use, not at install. Without that, every start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart install lab test lint results site

quickstart: $(INSTALLED)
	$(BIN)/stt run quickstart

install: $(INSTALLED)

lab: $(INSTALLED)
	$(BIN)/jupyter lab notebooks

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadscope --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

results: $(INSTALLED)
	$(BIN)/stt run all --plan full --out results
	$(BIN)/python tools/quote_figures.py

site: $(INSTALLED)
	$(BIN)/sphinx-build -q -W -E -c docs -d .venv/doctrees . site
	@rm -rf jupyter_execute
	@echo "Open site/index.html"

# An environment of another Python is replaced. The pins are complete, so two pip processes can share them.
$(INSTALLED): requirements.txt pyproject.toml .python-version
	@test -n "$(PYTHON)" || { echo "Install Python $(VERSION), or name it: make PYTHON=/path/to/python"; exit 1; }
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 15) or print("$(COST)")'
	test "$$($(BIN)/python -V 2>&1)" = "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear .venv
	grep -E $(TORCH) requirements.txt | $(PIP) & \
	grep -vE $(TORCH) requirements.txt | $(PIP) -e .; rest=$$?; wait $$! && exit $$rest
	touch $@
