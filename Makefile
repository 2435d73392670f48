PYTHON ?= python3
TOOLS := .venv-tools/bin
CONFORMANCE := .venv-conformance/bin

.PHONY: test demo coverage windows check lint fix conformance conformance-tools soak fuzz bench dist docs

test:
	$(PYTHON) -m unittest discover

demo:
	$(PYTHON) -m tests.demo

check: lint coverage

lint: $(TOOLS)/installed
	$(TOOLS)/ruff format --check .
	$(TOOLS)/ruff check .
	$(TOOLS)/mypy
	$(TOOLS)/mypy --platform win32

# The pure modules, which do no I/O, are listed in tests/test_structure.py.
coverage: export COVERAGE_FILE := $(CURDIR)/build/coverage/data
coverage: $(TOOLS)/installed
	rm -rf build/coverage && mkdir -p build/coverage
	COVERAGE_PROCESS_START=$(CURDIR)/pyproject.toml $(TOOLS)/python -m pytest -q
	$(TOOLS)/coverage combine --quiet
	$(TOOLS)/coverage report --fail-under=97
	$(TOOLS)/coverage report --fail-under=100 --include=$$($(TOOLS)/python -m tests.test_structure)

fix: $(TOOLS)/installed
	$(TOOLS)/ruff check --fix .
	$(TOOLS)/ruff format .

conformance: conformance-tools
	$(CONFORMANCE)/python -m tests.conformance $(ARGS)

# A machine without Node.js uses the one that install.sh brings.
conformance conformance-tools: export PATH := $(PATH):$(CURDIR)/.venv-programs/conda/bin
conformance-tools: $(CONFORMANCE)/installed
	tests/conformance/install.sh
	$(MAKE) --no-print-directory --silent tests/conformance/node_modules

soak:
	$(PYTHON) -m tests.soak $(ARGS)

fuzz:
	FUZZ_CASES=20000 $(PYTHON) -m unittest tests.test_fuzz

bench:
	$(PYTHON) -m tests.bench $(ARGS)

windows:
	.ci/windows $(ARGS)

dist:
	$(PYTHON) .ci/build_zipapp.py dist/deepseek-cursor-proxy.pyz

docs:
	$(PYTHON) -m tests.support.settings_page

$(TOOLS)/installed: .ci/requirements.txt
$(CONFORMANCE)/installed: tests/conformance/requirements.txt
$(TOOLS)/installed $(CONFORMANCE)/installed:
	$(PYTHON) -m venv $(dir $(@D))
	$(@D)/pip install --quiet --requirement $<
	touch $@

tests/conformance/node_modules: tests/conformance/package-lock.json
	cd $(@D) && npm ci --no-audit --no-fund --loglevel=error
	touch $@
