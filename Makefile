PYTHON ?= python3
VENV ?= .venv
DEMO ?= demo
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# The install compiles nothing. Without cached bytecode, every process that the tests start takes twice as long to import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test install reference gpu-check

demo: install
	$(BIN)/dflash-extract generate --model $(MODEL) --data docs/examples/prompts.jsonl --out $(DEMO)/answers.jsonl --max-new-tokens 64
	$(BIN)/dflash-extract run --model $(MODEL) --data $(DEMO)/answers.jsonl --store $(DEMO)/store --val-fraction 0.1
	$(BIN)/dflash-train run --config docs/examples/demo.toml --store $(DEMO)/store --out $(DEMO)/run
	$(BIN)/dflash-train export $(DEMO)/run --out $(DEMO)/drafter --overwrite
	$(BIN)/python docs/examples/decode.py $(MODEL) $(DEMO)/drafter "Lena has 14 stamps and buys 9 more. How many stamps does she have now?"
	$(BIN)/dflash-train eval $(DEMO)/drafter --store $(DEMO)/store

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

reference: install
	$(BIN)/python tests/reference.py

gpu-check: install
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU")'
	$(BIN)/python -m pytest tests/train/test_gpu.py tests/train/test_compile.py
	$(BIN)/python tests/bench/step.py large --rounds 1 --profile
	$(BIN)/python tests/bench/step.py large-muon --rounds 1 --trainers ours
	$(BIN)/python tests/bench/extraction.py

install: $(VENV)/installed

# PyPI's torch is the GPU build on Linux. dflash, specforge, speculators and trl are outside references for
# the demo and the tests, and their own pins clash with each other's.
$(VENV)/installed: pyproject.toml Makefile
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name it with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps dflash==0.1.0 specforge==0.2.0 speculators==0.9.0 hs-connectors trl==1.20.0
	touch $@
