PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: $(BIN)/graftrl
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/graftrl train ppo --env CartPole-v1 --steps 50000 --seed 0 --out $$run && \
	$(BIN)/graftrl eval $$run

test: $(BIN)/graftrl
	$(BIN)/pytest -n 2

lint: $(BIN)/graftrl
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/graftrl: pyproject.toml $(wildcard plugins/*/pyproject.toml) constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' \
		--editable 'plugins/offline[dev]' --editable plugins/ray --editable 'plugins/text[dev]'
	touch $@
