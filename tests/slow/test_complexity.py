"""FLOP counts against PyTorch's FlopCounterMode, whose import of torch._dynamo makes these tests slow."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import psyolo
from psyolo.models.build import build_model
from psyolo.models.complexity import measure_complexity
from psyolo.models.conv import fuse_batch_norm


@pytest.mark.parametrize("name", ["ps-yolo-n", "yolov12-n", "rtdetr-r18"])
def test_flops_equal_flop_counter_mode_even_in_inference_mode(name):
    model = build_model(psyolo.get_config(name).model, 10)
    fused_model = fuse_batch_norm(model)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        fused_model(torch.zeros(1, 3, 64, 96))
    with torch.inference_mode():
        total = measure_complexity(model, 64, 96)["total"]
    assert total.true_gflops == counter.get_total_flops() / 1e9
    assert total.gflops == counter.get_flop_counts()["Global"][torch.ops.aten.convolution] / 1e9


def test_info_imports_neither_dynamo_nor_sympy():
    script = (
        "import sys\n"
        "from psyolo.cli.main import main\n"
        "main(['info', 'visdrone-quarter-n'])\n"
        "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
