PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Each test file runs on one worker, so its module fixtures are built once. tests/conftest.py sets the order.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

.PHONY: setup demo test test-unit test-slow docs peers gpu-check gpu-campaign

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev,onnx,openvino,int8,geo,pandas,supervision,timm,prune,wandb,mlflow]'
	touch $@

demo: setup
	$(BIN)/psyolo demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m 'not slow'

test-unit: setup
	$(PYTEST) --ignore=tests/integration --ignore=tests/cuda --ignore=tests/slow

test-slow: setup
	$(PYTEST) -m slow

docs: setup
	$(BIN)/python tools/generate_reference.py

# Ultralytics is AGPL, so it gets separate environments, with the same torch version as .venv.
peers: .peers/8.3.63/installed .peers/8.4.277/installed .peers/export/installed

# Ultralytics' OpenVINO export needs torch.jit.trace, which torch 2.16 has dropped.
.peers/export/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install ultralytics==8.4.277 torch==2.14.1 onnx onnxslim onnxruntime openvino nncf
	touch $@

.peers/%/installed: | setup
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install ultralytics==$* faster-coco-eval hotcoco lap sahi onnxruntime openvino \
		$$($(BIN)/python -m pip freeze | grep -E '^(torch|torchvision|albumentations)==')
	touch $@

gpu-check: setup
	$(BIN)/pytest tests/cuda

MINUTES ?= 70
gpu-campaign: setup .peers/8.4.277/installed
	$(BIN)/python tools/gpu_campaign.py --data '$(DATA)' --minutes $(MINUTES) --page docs/benchmarks.md
