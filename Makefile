PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve test lint docs proto gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@

# make serve MODEL=HuggingFaceTB/SmolLM2-360M-Instruct ARGS='--mode disaggregated'
serve: install
	$(BIN)/twinpool serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python -m twinpool.settings_reference > docs/settings.md

PROTO_OUT ?= .
proto: install
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) \
		--grpc_python_out=$(PROTO_OUT) twinpool/rpc/twinpool.proto

# On the Python that is already there: it needs no Ray, no network and no .venv.
gpu-check:
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu_check.py $(ARGS)
