PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Tests start many interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install constraints
demo: $(INSTALLED)
	$(BIN)/narrowcast demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Pins the newest releases that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .cache/pin-venv
	.cache/pin-venv/bin/pip install --quiet --editable ".[dev]"
	.cache/pin-venv/bin/pip freeze --exclude-editable > constraints.txt

# Real models and inputs for the benchmarks: `make models`, or `make models MODELS=minilm`.
.PHONY: models
models: .cache/export-venv/installed
	.cache/export-venv/bin/python -m benchmarks.models $(MODELS)

.cache/export-venv/installed: benchmarks/requirements-models.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# Outside programs that the store and deployment tests run. Needs micromamba and a Debian-like system, not root.
# conda-forge's Prometheus has no promtool, so both are unpacked from the distribution's package.
.PHONY: programs
programs: .cache/programs/installed

.cache/programs/installed: APT = apt-get -qq -o Dir::State::Lists=$(abspath $(@D))/apt -o Dir::Cache=$(abspath $(@D))/apt
.cache/programs/installed:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		docker-compose kubernetes-helm minio-server nginx strace
	mkdir -p $(@D)/apt/partial
	cd $(@D)/apt && $(APT) update && $(APT) download prometheus && dpkg-deb --extract prometheus_*.deb .
	mv $(@D)/apt/usr/bin/* $(@D)/bin/
	rm -rf $(@D)/apt
	touch $@

# The heavy stock clients, and every ONNX node test through a server. Needs micromamba and x86-64 Linux.
.PHONY: interop
interop: $(INSTALLED) .cache/interop/installed
	$(BIN)/pytest --override-ini addopts=--import-mode=importlib tests/interop

# KServe and tritonclient need different protobuf releases. perf_analyzer needs glibc 2.38, so it gets its own.
.cache/interop/installed:
	rm -rf $(@D)
	$(PYTHON) -m venv $(@D)/kserve
	$(@D)/kserve/bin/pip install --quiet kserve==0.21.0
	$(@D)/kserve/bin/pip install --quiet --no-deps --platform manylinux_2_38_x86_64 --target $(@D)/perf \
		perf-analyzer==2.60.0
	micromamba create --yes --quiet --prefix $(abspath $(@D))/tools --override-channels --channel conda-forge \
		grpcurl sysroot_linux-64=2.39 libstdcxx openssl zlib
	touch $@

# The endurance tests at full length: about 30 minutes.
.PHONY: soak
soak: $(INSTALLED)
	SOAK=1 $(BIN)/pytest --capture=no tests/operations/test_endurance.py tests/operations/test_odd_requests.py \
		tests/engines/test_openvino.py

# Runs beside Triton, KServe and MLServer, then writes docs/performance.md. Needs a Debian-like x86-64 system
# with two cores, and a Python of 3.11 or 3.12 with its shared library. `make bench BENCH="real --models minilm"`.
.PHONY: bench
bench: $(INSTALLED) models $(addprefix .cache/peers/,$(addsuffix /installed,h2load triton kserve mlserver))
	$(BIN)/python -m benchmarks $(or $(BENCH),all render)

PEER_triton := nvidia-pytriton==0.7.0
PEER_kserve := kserve==0.21.0
PEER_mlserver := mlserver==1.7.1 uvloop==0.21.0
# Every peer runs the release of onnxruntime that narrowcast does. pip cannot resolve MLServer's pins; uv can.
.cache/peers/%/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python $(PEER_$*) \
		$$(sed -n 's/^onnxruntime-gpu==/onnxruntime==/p' constraints.txt)
	touch $@

.cache/peers/h2load/installed: APT = apt-get -qq -o Dir::State::Lists=$(abspath $(@D))/apt -o Dir::Cache=$(abspath $(@D))/apt
.cache/peers/h2load/installed:
	rm -rf $(@D) && mkdir -p $(@D)/apt/partial
	cd $(@D)/apt && $(APT) update && $(APT) download nghttp2-client libnghttp2-14 libjemalloc2 'libev4*'
	for package in $(@D)/apt/*.deb; do dpkg-deb --extract $$package $(@D); done
	rm -rf $(@D)/apt
	touch $@

# onnxruntime's CUDA provider and CuPy on stand-in libraries, with no GPU: see tests/gpu_sim/README.md.
.PHONY: gpu-sim
gpu-sim: $(INSTALLED)
	$(BIN)/python -m tests.gpu_sim.run pytest tests/gpu_sim $(ARGS)

# Needs an NVIDIA GPU and `.venv/bin/pip install --editable ".[cuda]"`, and no network.
.PHONY: gpu-check
gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# int8 and auto on unseen real inputs, beside the stock quantizers; rewrites the table in docs/accuracy.md.
.PHONY: accuracy
accuracy: $(INSTALLED) models .cache/stock-venv/installed
	$(BIN)/python -m benchmarks.accuracy $(MODELS)

# NNCF reports usage only through openvino-telemetry.
.cache/stock-venv/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet nncf==3.4.0 onnx==1.24.0 onnxruntime==1.32.0
	$(@D)/bin/pip uninstall --quiet --yes openvino-telemetry
	touch $@
