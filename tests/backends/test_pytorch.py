from unittest import mock

import torch
from torch import nn

from psyolo.backends.pytorch import disable_tf32_convolutions


def test_convolutions_without_tf32_keep_their_result(monkeypatch):
    model = nn.Sequential(
        nn.Conv2d(3, 4, (3, 1), stride=2, padding=(1, 0)),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4, bias=False),
        nn.Conv2d(4, 2, 3, padding="same"),
    )
    images = torch.rand(1, 3, 9, 8)
    expected = model(images)
    monkeypatch.setattr(torch, "_convolution", spy := mock.Mock(wraps=torch._convolution))
    disable_tf32_convolutions(model)
    assert model(images).equal(expected)
    assert [call.kwargs["allow_tf32"] for call in spy.call_args_list] == [False, False]
