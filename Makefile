PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TORCH := torch==2.13.0
DEMO_OUT := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint bench browser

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

# nanoGCG needs an older transformers, so it gets an environment of its own.
.venv-nanogcg/.ready:
	$(PYTHON) -m venv .venv-nanogcg
	.venv-nanogcg/bin/pip install --quiet $(TORCH)
	.venv-nanogcg/bin/pip install --quiet $(TORCH) nanogcg==0.3.0 transformers==4.47.1
	touch $@

bench: $(READY) browser .venv-nanogcg/.ready
	$(BIN)/python benchmarks/gcg_step.py --peer-python .venv-nanogcg/bin/python
	for name in memory patching overhead image_gcg decoding views; do $(BIN)/python benchmarks/$$name.py || exit; done
