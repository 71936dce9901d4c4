# make serve [MODEL=folder] [EXTRAS=tensorrt-rtx]
PYTHON ?= python3
BIN := .venv/bin
comma := ,

.PHONY: serve test lint protos

serve: .venv/installed-$(EXTRAS)
	$(BIN)/detectd serve $(MODEL)

test: .venv/installed-test$(if $(EXTRAS),$(comma)$(EXTRAS))
	$(BIN)/pytest

lint: .venv/installed-test$(comma)lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

protos: .venv/installed-test
	for proto in protos/*.proto; do \
	    $(BIN)/python -m grpc_tools.protoc -I protos $$proto \
	        --descriptor_set_out=server/detectd/protos/$$(basename $$proto .proto).binpb; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras.
.venv/installed-: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@
