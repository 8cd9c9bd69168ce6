# Every target first builds .conda/ if it is missing or outdated.
BIN := .conda/bin
# What activating the environment would do, for the commands that tests and examples start.
RUN := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONNOUSERSITE=1

.PHONY: env demo test lint bench

env:
	@python3 tools/make_env.py

demo: env
	$(RUN) $(BIN)/python projects/Quickstart/train.py

test: env
	$(RUN) $(BIN)/python -m pytest -n 3 --dist loadgroup

lint: env
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(RUN) $(BIN)/mypy
	$(RUN) $(BIN)/lint-imports

bench: env
	$(RUN) $(BIN)/python -m benchmarks
