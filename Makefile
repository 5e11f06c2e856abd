PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve test test-guardrail test-gpu test-published lint bench chaos

install: .venv/installed

# Triton is for the tests of the GPU kernels, which skip on a platform that it has no build for. It lies apart,
# or torch and diffusers would import it. openpi-client asks for numpy 1, which it does not need.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --only-binary :all: --target .venv/triton triton==3.9.0 || true
	$(BIN)/pip install --quiet --no-deps openpi-client==0.1.2
	touch $@

serve: install
	$(BIN)/mstar serve $(ARGS)

# Three workers, since many tests wait for a deadline. A file stays on one, since its tests share servers.
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

# An environment on top of .venv, whose torch it shares. In .venv itself, diffusers and transformers would
# import the guardrail's torchvision, which may not fit that torch.
SITE := -c 'import site; print(site.getsitepackages()[0])'

.venv-guardrail/installed: .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python $(SITE) > "$$($(@D)/bin/python $(SITE))/base.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[guardrail]'
	touch $@

test-guardrail: .venv-guardrail/installed
	.venv-guardrail/bin/python -m pytest test/guardrail $(ARGS)

# On one GPU, which the ranks share. It uses $(PYTHON) as it is, since .venv has the CPU build of torch.
# DEVICE=cpu runs it small, in .venv if there is one. ARGS names stages; see ARGS=--help.
DEVICE ?= cuda
test-gpu:
	@$(or $(if $(filter cpu,$(DEVICE)),$(wildcard $(BIN)/python)),$(PYTHON)) -m test.gpu.runner --device $(DEVICE) $(ARGS)

# mstar against diffusers on real weights, in the same environment as test-gpu. See ARGS=--help.
test-published:
	@$(PYTHON) -m test.gpu.published $(or $(CHECKPOINT),$(error name one, as in CHECKPOINT=nvidia/Cosmos3-Nano)) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Several GB, so not part of .ci/run. The package is not installed: these tests need only what is listed.
TORCH_VERSIONS ?= 2.9.1 2.13.0 2.14.1 2.16.0
.PHONY: test-torch-versions

.venv-torch-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install torch==$* numpy psutil pydantic ruamel.yaml hypothesis pytest pytest-timeout
	touch $@

test-torch-versions: $(TORCH_VERSIONS:%=.venv-torch-%/installed)
	@failed=; for version in $(TORCH_VERSIONS); do \
		echo "torch $$version"; \
		.venv-torch-$$version/bin/pytest --confcutdir test/modular/distributed test/modular/distributed $(ARGS) \
			|| failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "failed on torch$$failed"; exit 1; }

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install
	$(BIN)/python -m benchmarks.chaos $(ARGS)
	$(BIN)/python -m benchmarks.job_kills
