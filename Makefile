# Each target installs its dependency groups in .venv, or in .venv-peers if it runs other fairness libraries.
# PYTHON names the interpreter, 3.15 or later.
PYTHON ?= python3
BIN := .venv/bin
PEERS_BIN := .venv-peers/bin

.PHONY: demo test test-slow test-services lint format docs wheel papers simulations bench

demo: .venv/base
	$(BIN)/evenhand demo

# Every test except those marked `slow` or `services`.
test: .venv/test
	$(BIN)/pytest -n auto

test-slow: .venv/test
	$(BIN)/pytest -n auto -m "slow and not services"

# Needs Java, PostgreSQL and Chromium; .ci/run installs them on Debian.
test-services: .venv/test .venv/services
	$(BIN)/pytest -m services

lint: .venv/test .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Builds the manual in docs/_build. The references depend on the source, so nothing cached is reused.
docs: .venv/docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs docs/_build

wheel: .venv/lint
	$(BIN)/python -m build --outdir dist

papers: .venv-peers/papers
	$(PEERS_BIN)/python -m experiments.fairness_paper
	$(PEERS_BIN)/python -m experiments.privacy_paper
	$(PEERS_BIN)/python -m experiments.privacy_adult

simulations: .venv/base
	$(BIN)/python -m experiments.certificate
	$(BIN)/python -m experiments.classes_and_scores
	$(BIN)/python -m experiments.estimator_repeats
	$(BIN)/python -m experiments.real_tables
	$(BIN)/python -m experiments.planning
	$(BIN)/python -m experiments.comparison
	$(BIN)/python -m experiments.audit_coverage
	$(BIN)/python -m experiments.audit_randomized
	$(BIN)/python -m experiments.amounts_coverage
	$(BIN)/python -m experiments.privacy_coverage
	$(BIN)/python -m experiments.monitor
	$(BIN)/python -m experiments.subsets
	$(BIN)/python -m experiments.probabilities
	$(BIN)/python -m experiments.regression
	$(BIN)/python -m experiments.subgroups
	$(BIN)/python -m experiments.monotone_scorecards

bench: .venv-peers/peers
	$(PEERS_BIN)/python -m benchmarks.fitting
	$(PEERS_BIN)/python -m benchmarks.classes_and_scores
	$(PEERS_BIN)/python -m benchmarks.privacy
	$(PEERS_BIN)/python -m benchmarks.commands
	$(PEERS_BIN)/python -m benchmarks.interfaces
	$(PEERS_BIN)/python -m benchmarks.features
	$(PEERS_BIN)/python -m benchmarks.scaling
	$(PEERS_BIN)/python -m benchmarks.accuracy
	$(PEERS_BIN)/python -m benchmarks.amounts
	$(PEERS_BIN)/python -m benchmarks.scorecards
	$(PEERS_BIN)/python -m benchmarks.regression
	$(PEERS_BIN)/python -m benchmarks.pay
	$(PEERS_BIN)/python -m benchmarks.subgroups

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%: .venv/base
	$(BIN)/pip install --quiet --group $*
	touch $@

.venv-peers/papers: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	$(PEERS_BIN)/pip install --quiet --no-warn-conflicts --editable . --group papers
	$(PEERS_BIN)/pip install --quiet --no-deps --group papers-no-deps
	touch $@

# multi-freq-ldpy requires numba, which downgrades NumPy below evenhand's floor in this environment only.
.venv-peers/peers: .venv-peers/papers
	$(PEERS_BIN)/pip install --quiet --no-warn-conflicts --group peers
	touch $@
