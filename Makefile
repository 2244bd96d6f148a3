# Each target installs what it needs into .venv* folders here. Only Python and make are assumed.
PYTHON ?= python3
K80_PYTHON ?= >=3.10,<3.12
BENCHMARKS ?= device decoding_less host_cost files policies sources listing detection scans everyday training autotune handwritten porting jax_and_tables
UV := .venv-tools/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --python
JOBS ?= 2
LANE ?= .venv
HAS_DRIVER := $(shell command -v nvidia-smi)
# An idle process takes tests from a busy one, so every core works to the end.
PYTEST := pytest -q -p no:cacheprovider --numprocesses $(JOBS) --dist worksteal

.PHONY: demo docs quick test lint site test-current test-k80 test-combinations test-gpu test-versions test-installs bench bench-exported clean

demo: .venv/installed
	.venv/bin/gpupipe autotune --budget 60
	.venv/bin/gpupipe bench

quick: lint
	.venv/bin/$(PYTEST) -m "not slow"

test:
	$(MAKE) --no-print-directory --jobs $(JOBS) --output-sync .venv/developing .venv-k80/installed .venv-jax/installed
	$(MAKE) --no-print-directory --keep-going --jobs 1 lint site test-current test-k80

lint: .venv/developing
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

docs: .venv/developing
	.venv/bin/python -m docs.make_reference
	$(MAKE) --no-print-directory site

# Any warning fails it, such as one of a broken link or of a page that no menu lists.
site: .venv/developing
	rm -rf build/site
	.venv/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees --fresh-env . build/site
	cp build/site/README.html build/site/index.html
	@echo "Open build/site/index.html"

test-current: .venv/developing .venv-jax/installed
	GPUPIPE_JAX_PYTHON=$(CURDIR)/.venv-jax/bin/python .venv/bin/$(PYTEST) $(if $(EVERY_TEST),,-m "not thorough")

test-k80: .venv-k80/installed
	.venv-k80/bin/$(PYTEST) $(if $(EVERY_TEST),,-m "not one_lane and not thorough")

# Random recipes, where EVERY_TEST=1 runs only enough for every pair of features.
SEED ?= 1
COUNT ?= 300
test-combinations: .venv/developing
	COMBINATIONS_SEED=$(SEED) COMBINATIONS_COUNT=$(COUNT) .venv/bin/$(PYTEST) tests/combinations

# On a machine with a GPU. It ends with a report to paste.
test-gpu: $(if $(filter .venv,$(LANE)),.venv/developing,$(LANE)/installed) $(filter .venv-k80/cuda,$(LANE)/cuda)
	$(LANE)/bin/python benchmarks/gpu_report.py

# The training tests on releases between the two lanes. CI doesn't run this.
test-versions: .venv-tf2.16/installed .venv-tf2.19/installed
	.venv-tf2.16/bin/$(PYTEST) tests/training
	.venv-tf2.19/bin/$(PYTEST) tests/training

# Each documented install, for real, in an environment that is deleted afterwards. It needs no card,
# but downloads several GB, so CI doesn't run it. INSTALLS names some of them, such as k80-cuda.
test-installs: | $(UV)
	python3 tests/installs/run.py --uv $(UV) --python '$(PYTHON)' --k80-python '$(K80_PYTHON)' $(INSTALLS)

# A missed target fails its benchmark, and the rest still run. Each file has a process of its own,
# so that it doesn't inherit another's heap.
bench: .venv/benchmarking .venv-k80/installed
	mkdir -p build
	-for name in $(BENCHMARKS); do .venv/bin/pytest benchmarks/test_$$name.py -q --tb=line \
		--benchmark-json build/$$name.json; done
	-.venv-k80/bin/pytest benchmarks -q --tb=line -k "addons or tfa or host_cost" --benchmark-json build/k80.json
	.venv/bin/python benchmarks/chart.py build/speed.png build/device.json build/files.json \
		build/decoding_less.json

bench-exported: .venv/developing .venv-jax/installed
	.venv/bin/python -m benchmarks.export_stage build/stage
	.venv-jax/bin/python -m benchmarks.run_exported build/stage

clean:
	rm -rf .venv .venv-* build dist

$(UV):
	python3 -m venv .venv-tools
	.venv-tools/bin/pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python '$(PYTHON)' .venv
	$(INSTALL) .venv -e "$(if $(HAS_DRIVER),.[cuda],.)"
	-$(if $(HAS_DRIVER),.venv/bin/gpupipe doctor --fix)
	touch $@

.venv/developing: .venv/installed
	$(INSTALL) .venv -e ".[test,lint,docs,notebooks]"
	touch $@

.venv/benchmarking: .venv/developing
	$(INSTALL) .venv -e ".[bench]"
	touch $@

.venv-k80/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python '$(K80_PYTHON)' .venv-k80
	$(INSTALL) .venv-k80 -e ".[k80,test]"
	touch $@

.venv-k80/cuda: .venv-k80/installed
	$(INSTALL) .venv-k80 -e ".[k80-cuda]"
	-.venv-k80/bin/gpupipe doctor --fix
	touch $@

KERAS_2.16 := 3.3
KERAS_2.19 := 3.10
.venv-tf%/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python '$(K80_PYTHON)' $(@D)
	$(INSTALL) $(@D) -e ".[test]" "tensorflow==$*.*" "keras==$(KERAS_$*).*"
	touch $@

# On its own, to prove that the runner of the exported stage needs no TensorFlow.
.venv-jax/installed: | $(UV)
	$(UV) venv --quiet --allow-existing --python '$(PYTHON)' .venv-jax
	$(INSTALL) .venv-jax jax
	touch $@
