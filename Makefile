PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-engines test-others test-fast test-versions lint bench bench-gpu bench-recorder bench-load bench-report bench-weights noise

demo: $(VENV)/.vllm
	$(BIN)/python -m fixtures.demo

# One engine runs at a time, and the other tests beside it.
test: $(VENV)/.vllm $(BIN)/chromium
	$(MAKE) --no-print-directory --jobs=2 --keep-going test-engines test-others

test-engines: $(VENV)/.vllm
	$(BIN)/python -m pytest -m vllm

test-others: $(VENV)/.vllm $(BIN)/chromium
	$(BIN)/python -m pytest -m "not vllm" --quiet

test-fast: $(VENV)/.base
	$(BIN)/python -m pytest -m "not vllm and not slow"

# The older vLLM gets a folder of its own, which the rig puts ahead of the installed one.
test-versions: $(VENV)/.vllm
	test -d $(VENV)/vllm-0.32 || $(PIP) --no-deps --target $(VENV)/vllm-0.32 \
		vllm==0.32.0 lm-format-enforcer==0.11.3 interegular
	RIG_VLLM=$(VENV)/vllm-0.32 $(BIN)/python -m pytest $(patsubst %,tests/hooks/vllm/test_%.py,gallery healthy not_faults weights)

# mypy cannot follow setuptools' package-dir, so a link gives the folders their installed names.
lint: $(VENV)/.base
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m pytest --quiet tests/test_architecture.py
	mkdir -p build/types && ln -sfn ../.. build/types/tapreport
	$(BIN)/mypy --strict -p tapreport.tap -p tapreport.hooks -p tapreport.analyze -p tapreport.selftest -p fixtures -p bench

bench: bench-gpu bench-recorder bench-load bench-report bench-weights

bench-gpu: $(VENV)/.base
	$(BIN)/python -m bench.gpu

bench-recorder: $(VENV)/.rivals
	$(BIN)/python -m bench.recorder --msprobe $(VENV)/msprobe

bench-load: $(VENV)/.base
	$(BIN)/python -m bench.load

# BASELINE is a folder with the glm53 recorder's scripts. Without it there are times, and no ratios.
bench-report: $(VENV)/.base
	$(BIN)/python -m bench.report $(if $(BASELINE),--baseline $(BASELINE))

bench-weights: $(VENV)/.rivals
	$(BIN)/python -m bench.weights

noise: $(VENV)/.vllm
	$(BIN)/python -m bench.noise

$(VENV)/.base: pyproject.toml tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r tests/requirements.txt -e .
	touch $@

$(BIN)/chromium: | $(VENV)/.base
	bash fixtures/install-chromium.sh $(VENV)

# The official vLLM wheel, without its CUDA-only dependencies.
# Only glm5next needs torchvision. Beside a CPU torch it breaks transformers' imports, so it gets a folder of its own.
$(VENV)/.vllm: fixtures/rig/requirements.txt | $(VENV)/.base
	$(PIP) -r fixtures/rig/requirements.txt
	$(PIP) --no-deps vllm==0.35.0
	$(PIP) --no-deps --upgrade --target $(VENV)/torchvision torchvision==0.28.0
	touch $@

$(VENV)/.rivals: bench/msprobe.txt | $(VENV)/.vllm
	$(PIP) lovely-tensors
	$(PIP) --no-deps --upgrade --target $(VENV)/msprobe -r $<
	touch $@
