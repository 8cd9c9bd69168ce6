# Every target first builds .conda/ if it is missing or outdated.
BIN := .conda/bin
# What activating the environment would do, for the commands that tests and examples start.
RUN := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONNOUSERSITE=1

# More workers than the two cores that this is sized for, since many tests wait for a server or a signal.
PYTEST := $(RUN) $(BIN)/python -m pytest --dist loadgroup

.PHONY: env old-env demo test test-slow test-gpu lint bench

env:
	@python3 tools/make_env.py

old-env:
	@python3 tools/make_old_env.py

demo: env
	$(RUN) $(BIN)/python projects/Quickstart/train.py

test: env
	$(PYTEST) -n 3 -m "not slow and not gpu"

test-slow: env old-env
	$(PYTEST) -n 4 -m slow

test-gpu: env
	$(PYTEST) -n 3 -m gpu tests/gpu

lint: env
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(RUN) $(BIN)/mypy
	$(RUN) $(BIN)/lint-imports

bench: env
	$(RUN) $(BIN)/python -m benchmarks
