BIN := .venv/bin
PROTOS = $(shell find protos -name '*.proto' | sort)
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I protos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

.PHONY: generate
generate:
	$(call PROTOC,protos)
