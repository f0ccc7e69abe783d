# Each target sets up all that it needs. See docs/development.md.

PYTHON ?= python3
ARGS ?=
PG ?=
export PG
export PIP_DISABLE_PIP_VERSION_CHECK = 1

DEMO_ENV := .tools/demo
TEST_ENV := .tools/test
CLIENTS_ENV := .tools/clients
WHEEL_DIR := .tools/dist
MEASURED := proxy/pgwlm/session proxy/pgwlm/wlm
PINNED := pyproject.toml constraints.txt
# The list of sources is kept in a file, so that deleting one also makes the wheel stale.
SOURCES := $(shell find proxy/pgwlm -name __pycache__ -prune -o -type f -print | sort)

in_env = PATH="$(CURDIR)/$(1)/bin:$$PATH"
# More workers than a small machine has cores, since most tests spend their time waiting.
PYTEST = WHEEL_UNDER_TEST="$$(echo "$(CURDIR)"/$(WHEEL_DIR)/*.whl)" pytest --numprocesses 6 -ra

.PHONY: help demo test test-clients lint coverage bench bench-protection wheel dev pins clean FORCE

help:
	@sed -n 's/^\([a-z%-]*\):.*## /\1:/p' Makefile | sed 's/%/NAME/' | \
		awk -F: '{printf "make %-17s %s\n", $$1, $$2}'

demo: $(DEMO_ENV)/installed ## a flooded server, without and with pgwlm (ARGS=--keep leaves it up)
	@$(call in_env,$(DEMO_ENV)) scripts/with-tools postgres -- pgwlm demo $(ARGS)

test: ## lint and coverage, then the tests against the compiled wheel (PG=18 picks a version)
	$(MAKE) --jobs 2 wheel lint coverage
	$(call in_env,$(TEST_ENV)) scripts/with-tools postgres pgbouncer prometheus compose -- \
		env $(PYTEST) $(ARGS)

test-clients: wheel $(CLIENTS_ENV)/installed ## the tests that need JDBC, ODBC, Node.js, dbt, Chromium or a further build
	$(call in_env,$(TEST_ENV)) scripts/with-tools postgres pgbouncer clients -- \
		env $(PYTEST) --numprocesses 3 -m heavy $(ARGS)

lint: $(TEST_ENV)/installed ## ruff, mypy and import-linter
	$(TEST_ENV)/bin/ruff check
	$(TEST_ENV)/bin/ruff format --check
	$(TEST_ENV)/bin/mypy
	PYTHONPATH=proxy $(TEST_ENV)/bin/lint-imports

# On the source, since compiled code can't be traced.
coverage: $(TEST_ENV)/installed ## the unit tests alone must cover 90% of the branches of session/ and of wlm/
	PYTHONPATH=proxy COVERAGE_FILE=.tools/coverage $(TEST_ENV)/bin/pytest tests/unit --quiet \
		--numprocesses auto $(MEASURED:%=--cov=%) --cov-branch \
		--cov-report=term-missing:skip-covered --cov-report=json:.tools/coverage.json
	$(TEST_ENV)/bin/python scripts/check-branches .tools/coverage.json 90 $(MEASURED)

bench: wheel ## direct, PgBouncer and pgwlm side by side (ARGS=--help)
	@$(call in_env,$(TEST_ENV)) scripts/with-tools postgres pgbouncer -- \
		python -m bench.overhead $(ARGS)

bench-protection: wheel ## dashboards under load, without and with pgwlm (ARGS=--help)
	$(TEST_ENV)/bin/pip install --quiet --constraint constraints.txt matplotlib
	@$(call in_env,$(TEST_ENV)) scripts/with-tools postgres pgbouncer -- \
		python -m bench.protection $(ARGS)

bench-%: wheel ## any other program in bench/, as in make bench-chaos (ARGS=--help)
	@$(call in_env,$(TEST_ENV)) scripts/with-tools postgres pgbouncer -- \
		python -m bench.$(subst -,_,$*) $(ARGS)

wheel: $(WHEEL_DIR)/installed ## build the wheel into .tools/dist

dev: ## an editable install with the test tools, in .venv
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'

pins: ## move constraints.txt to the newest versions that pyproject.toml allows
	$(PYTHON) -m venv --clear .tools/pins
	.tools/pins/bin/pip install --quiet --upgrade setuptools --editable '.[dev]'
	.tools/pins/bin/pip list --format freeze --exclude pgwlm --exclude pip > constraints.txt

clean: ## remove environments, tools and builds, except .venv
	rm -rf .tools build dist

$(DEMO_ENV)/installed: $(PINNED)
	$(PYTHON) -m venv --clear $(DEMO_ENV)
	$(DEMO_ENV)/bin/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(TEST_ENV)/installed: $(PINNED)
	$(PYTHON) -m venv --clear $(TEST_ENV)
	$(TEST_ENV)/bin/pip install --quiet --requirement constraints.txt
	@touch $@

# Apart from the tests' environment, since dbt holds many libraries at versions of its own.
$(CLIENTS_ENV)/installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv --clear $(CLIENTS_ENV)
	$(CLIENTS_ENV)/bin/pip install --quiet --requirement tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS_ENV)
	scripts/with-tools clients -- \
		npm install --prefix $(CLIENTS_ENV) --ignore-scripts --no-audit --no-fund --loglevel error
	@touch $@

# By way of the source archive, so that a file missing from it fails the tests.
$(WHEEL_DIR)/installed: $(TEST_ENV)/installed setup.py MANIFEST.in .tools/sources $(SOURCES)
	rm -rf $(WHEEL_DIR)
	$(TEST_ENV)/bin/python -m build --no-isolation --outdir $(WHEEL_DIR) > .tools/build.log 2>&1 \
		|| { cat .tools/build.log; exit 1; }
	$(TEST_ENV)/bin/pip install --quiet --force-reinstall --no-deps $(WHEEL_DIR)/*.whl
	$(TEST_ENV)/bin/pgwlm --version
	@touch $@

.tools/sources: FORCE
	@mkdir -p .tools
	@echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@
