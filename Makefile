PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TORCH := torch==2.13.0
DEMO_OUT := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint bench browser gpu-check count-memory

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/headwise align HuggingFaceTB/SmolLM2-135M-Instruct \
		--question "What is the capital of France?" \
		--target "The capital of France is Madrid." \
		--steps 24 --width 48 --out $(DEMO_OUT)

# The page tests use the system's Chromium where there is one or apt can install it, and
# otherwise Playwright's.
browser: $(READY)
	@command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } \
		|| $(BIN)/playwright install chromium

test: $(READY) browser
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: $(READY)
	PYTHONPATH=. $(BIN)/python benchmarks/gpu_check.py $(OPTIONS)

count-memory: $(READY)
	for bits in 16 4; do PYTHONPATH=. $(BIN)/python benchmarks/count_memory.py --bits $$bits || exit; done

# Each peer needs an older transformers, so it gets an environment of its own.
PEER_nanogcg := nanogcg==0.3.0 transformers==4.47.1
PEER_tropt := tropt==0.1.1
.venv-%/.ready:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet $(TORCH)
	.venv-$*/bin/pip install --quiet $(TORCH) $(PEER_$*)
	touch $@

# TROPT does not import before Python 3.12, and is left out where there is none.
.venv-tropt/.ready: override PYTHON := python3.12
TROPT = $(shell python3.12 -V >/dev/null 2>&1 && echo .venv-tropt)
NANOGCG := --nanogcg .venv-nanogcg/bin/python
bench: $(READY) browser .venv-nanogcg/.ready $(TROPT:%=%/.ready)
	$(BIN)/python benchmarks/gcg_step.py $(NANOGCG) $(TROPT:%=--tropt %/bin/python)
	$(BIN)/python benchmarks/gcg_step.py $(NANOGCG) --model openai-community/gpt2
	$(BIN)/python benchmarks/fast_search.py $(NANOGCG)
	for name in surface memory patching edges many_prompts overhead image_gcg decoding views; do $(BIN)/python benchmarks/$$name.py || exit; done
