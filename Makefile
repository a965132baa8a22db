BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.ready
export UV_COMPILE_BYTECODE := 1
# Otherwise each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install deep demo test test-all test-long lint lock bench cluster

install: $(READY)

# uv finds the Python of .python-version, or fetches it, so the system's may be older. From /, pyenv does not see .python-version.
$(UV):
	cd / && python3 -m venv $(CURDIR)/.tools
	.tools/bin/pip install --quiet uv

$(READY): pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --python $(BIN)/python -r requirements.lock -e .
	touch $@

deep: $(READY)
	UV_COMPILE_BYTECODE=0 $(UV) pip install --quiet --python $(BIN)/python -c requirements.lock -e '.[deep]'

demo: $(READY)
	$(BIN)/pcs-dask demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -q

test-all: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -q -m '(real or servers) and not long'

test-long: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -q -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: | $(UV)
	$(UV) pip compile --quiet --universal --no-header --no-annotate --extra s3 --group dev pyproject.toml -o requirements.lock

# SPAMS is under the GPL, so it is installed for this alone.
bench: $(READY)
	$(UV) pip install --quiet --python $(BIN)/python -c requirements.lock spams-bin
	for name in encode svm mixture faces small_jobs inputs lakes streaming; do $(BIN)/python benchmarks/$$name.py || exit; done

cluster: $(READY)
	$(BIN)/python cluster/local.py
