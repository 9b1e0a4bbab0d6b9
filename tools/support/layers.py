"""Pairs the layers of two implementations by execution order. The baseline's environment imports it too."""

import torch
from torch import nn


def list_layers(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    """Return the trainable convolutions and BatchNorm layers of `model` in execution order.

    Those of `head` come last, in definition order: Ultralytics versions run its branches in different orders.
    """
    layers: list[nn.Module] = []
    hooks = [
        module.register_forward_pre_hook(lambda layer, _: layers.append(layer))
        for module in model.modules()
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d) and module.weight.requires_grad
    ]
    with torch.no_grad():
        model.eval()(torch.zeros(1, 3, 64, 64))
    for hook in hooks:
        hook.remove()
    head_layers = [module for module in head.modules() if module in layers]
    return [layer for layer in layers if layer not in head_layers] + head_layers


def pop_gradients(layers: list[nn.Module]) -> list[torch.Tensor]:
    """Return the gradients of the parameters of `layers`, and reset them to None."""
    gradients = [parameter.grad for layer in layers for parameter in layer.parameters()]
    for layer in layers:
        layer.zero_grad()
    return gradients
