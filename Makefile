# Each target sets up what it needs in .venv, Node included. Only Python 3.11 or later has to be there already.

PYTHON ?= python3
PORT ?= 8000
RUN = PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: demo test check web arm64 bench gpu-bundle gpu-check
.NOTPARALLEL:

demo: web
	$(RUN) kilnlm demo --port $(PORT)

test: check web
	$(RUN) npm test
	$(RUN) OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

check: .venv/test.installed node_modules/.package-lock.json
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) npm run check

# An arm64 Python for qemu-user, without which the tests skip that architecture. Needs Debian or Ubuntu.
arm64: .venv/test.installed
	$(RUN) python tests/kernels/arm64_python.py

# kilnlm beside its peers. BENCH takes options, such as "--models 135M --rows decode", or "--help".
bench: .venv/test.installed web
	$(RUN) python benchmarks/peers $(BENCH)

# A folder that needs neither TVM nor a network. GPU_PYTHON is the version on the machine that will run it.
gpu-bundle: .venv/demo.installed
	$(RUN) python benchmarks/gpu_check/bundle.py build/gpu-check $(if $(GPU_PYTHON),--python-version $(GPU_PYTHON))

# Where the folder was brought in and the compiler is not set up, it runs as it is.
gpu-check: $(if $(wildcard .venv/demo.installed),gpu-bundle,$(if $(wildcard build/gpu-check),,gpu-bundle))
	$(RUN) $(PYTHON) build/gpu-check

web: node_modules/.package-lock.json
	$(RUN) npm run build

node_modules/.package-lock.json: package-lock.json | .venv/demo.installed
	$(RUN) npm ci --ignore-scripts

.venv/demo.installed: pyproject.toml | .venv/bin/pip
	$(RUN) pip install --editable ".[compile,web]"
	touch $@

.venv/test.installed: pyproject.toml | .venv/bin/pip
	$(RUN) pip install --editable ".[compile,cuda,web,test]"
	touch $@ .venv/demo.installed

.venv/bin/pip:
	$(PYTHON) -m venv .venv
