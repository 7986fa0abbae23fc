BIN := .venv/bin
# uv finds or downloads the Python of .python-version. Without one on PATH, any python3 installs it into .uv/.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: demo setup test lint format clean

demo: setup
	$(BIN)/snakemake --cores 8

setup: .venv/.installed

.uv/bin/uv:
	python3 -m pip install --quiet --target .uv uv

.venv/.installed: .python-version pyproject.toml envs/requirements.txt envs/development.txt | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --python .venv --compile-bytecode -r envs/requirements.txt -r envs/development.txt --editable . --quiet
	$(BIN)/python -m compileall -q scripts/zooquant  # else every job compiles it where Python may not cache
	touch $@

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile rules examples/imagenet/Snakefile
	$(BIN)/snakemake --lint

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/snakefmt Snakefile rules examples/imagenet/Snakefile

clean:
	rm -rf results .snakemake
