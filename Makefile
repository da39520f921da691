PYTHON ?= python3
VENV ?= .venv
DEMO ?= demo
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# dflash, specforge, speculators and trl are outside references for the demo and the tests. Their own pins clash with
# each other's, so they are installed without their dependencies, and pip is told not to list the clashes.
REFERENCES := dflash specforge speculators hs-connectors trl
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --disable-pip-version-check \
	--constraint constraints.txt

# Of the machine with the GPU, which need not be the one that collects its wheels.
GPU_PYTHON_VERSION ?= 3.12
GPU_PLATFORMS ?= manylinux_2_28_x86_64 manylinux_2_27_x86_64 manylinux2014_x86_64
GPU_CHECK = tests/bench/gpu_check.py $(STAGES) $(if $(OUT),--out "$(OUT)") $(if $(CACHE),--cache "$(CACHE)") \
	$(if $(filter-out 0,$(REHEARSE)),--rehearse)

# The install compiles nothing. Without cached bytecode, every process that the tests start takes twice as long to import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest install pins reference vllm-check kernel-check gpu-wheels gpu-check

demo: install
	$(BIN)/dflash-extract generate --model $(MODEL) --data docs/examples/prompts.jsonl --out $(DEMO)/answers.jsonl --max-new-tokens 64
	$(BIN)/dflash-extract run --model $(MODEL) --data $(DEMO)/answers.jsonl --store $(DEMO)/store --val-fraction 0.1
	$(BIN)/dflash-train run --config docs/examples/demo.toml --store $(DEMO)/store --out $(DEMO)/run
	$(BIN)/dflash-train export $(DEMO)/run --out $(DEMO)/drafter --overwrite
	$(BIN)/dflash-train eval $(DEMO)/drafter --store $(DEMO)/store
	$(BIN)/python docs/examples/decode.py $(MODEL) $(DEMO)/drafter \
		"Lena has 14 stamps and buys 9 more. How many stamps does she have now?" \
		"A bakery sells 12 cakes a day. How many cakes does it sell in 6 days?"

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

# Many of these mostly wait, for a timeout or an outage, so even two cores have work for three processes.
test-slow: install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile -m slow

# Every direct dependency at the lowest version that pyproject.toml allows, except torch, which is the pinned one.
# The outside references need newer ones, so only the tests of storage, inputs and extraction run.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint constraints.txt torch uv pytest pytest-timeout
	echo "torch; sys_platform == 'never'" > $(LOWEST)/no-torch.txt
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST)/bin/python --resolution lowest-direct --only-binary :all: \
		--overrides $(LOWEST)/no-torch.txt --output-file $(LOWEST)/lowest.txt pyproject.toml
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python --no-deps --requirement $(LOWEST)/lowest.txt --editable .
	$(LOWEST)/bin/python -m pytest tests/shared tests/extract/write tests/extract/inputs/test_files.py \
		tests/extract/commands/test_extract.py

reference: install
	$(BIN)/python tests/reference.py

# vLLM pins its own torch, so it has an environment of its own. The tests start one server at a time.
vllm-check: install
	@test -n "$(VLLM_PYTHON)" || { echo "name a Python that has vLLM, with make vllm-check VLLM_PYTHON=..." >&2; exit 1; }
	@"$(VLLM_PYTHON)" -c 'import importlib.util, sys; sys.exit(None if importlib.util.find_spec("vllm") else "VLLM_PYTHON has no vLLM; install it there")'
	@"$(VLLM_PYTHON)" -P -c 'import importlib.util, sys; sys.exit(None if importlib.util.find_spec("dflash_extract") else "VLLM_PYTHON lacks this package; run its pip install . here")'
	VLLM_PYTHON="$(VLLM_PYTHON)" $(BIN)/python -m pytest --verbose -rP --show-capture=stdout tests/vllm

# It needs no GPU, but PyPI's CUDA build of torch. CUDA_PYTHON names another Python that has that and this package.
kernel-check: install
	$(or $(CUDA_PYTHON),$(BIN)/python) tests/bench/build_kernels.py 90
	$(or $(CUDA_PYTHON),$(BIN)/python) tests/bench/build_kernels.py 120

# The folder gets its name only when it is whole, since gpu-check goes by its presence.
gpu-wheels:
	rm -rf gpu-wheels gpu-wheels.partial
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --requirement tests/bench/gpu_wheels.txt \
		--python-version $(GPU_PYTHON_VERSION) $(addprefix --platform ,$(GPU_PLATFORMS)) --dest gpu-wheels.partial
	mv gpu-wheels.partial gpu-wheels
	@du -sh gpu-wheels

# With the wheels it needs no network, and uses the machine's own torch. Without them it installs the project.
ifneq ($(wildcard gpu-wheels),)
gpu-check:
	$(PYTHON) $(GPU_CHECK) --wheels gpu-wheels
else
gpu-check: install
	$(if $(filter-out 0,$(REHEARSE)),,$(PIP_INSTALL) --editable '.[fla]')
	$(BIN)/python $(GPU_CHECK)
endif

install: $(VENV)/installed

# PyPI's torch is the GPU build on Linux.
$(VENV)/installed: pyproject.toml constraints.txt Makefile
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name it with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable '.[dev]'
	$(PIP_INSTALL) --no-deps $(REFERENCES)
	touch $@

# Records what $(VENV) holds. Build tags such as +cpu and torch's GPU libraries are left out, so that one file suits
# every machine.
pins:
	frozen=$$($(BIN)/python -m pip freeze --exclude-editable --exclude setuptools) && { \
		echo '# The versions that `make install` takes. `make pins` writes this file; see CONTRIBUTING.md.'; \
		echo "$$frozen" | sed -E -e '/^(nvidia|cuda|triton)/d' -e 's/[+].*//'; \
	} > constraints.txt
