#!/usr/bin/env python3
"""Embed trained PS-YOLO-plus weights in a wider and deeper config, as initial weights for `train.weights`.

The pyramid levels of the trained model keep their outputs: its channels do not read the added channels,
and each added block starts as the identity. Added channels and levels have random weights.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import psyolo
from psyolo.checkpoint.weights import Weights
from psyolo.models.blocks import SPPF, Bottleneck
from psyolo.models.conv import Conv
from psyolo.training.initialization import initialize_box_biases


@torch.no_grad()
def embed_module(source: nn.Module, target: nn.Module, input_part_count: int = 1) -> None:
    """Copy `source` into the first channels of `target`, whose input has `input_part_count` equal parts."""
    if isinstance(source, nn.Conv2d | nn.BatchNorm2d):
        for name, tensor in source.state_dict().items():
            destination = getattr(target, name)
            if tensor.ndim == 4:
                destination[: len(tensor)] = 0
                tensor, destination = (x.unflatten(1, (input_part_count, -1)) for x in (tensor, destination))
            destination[tuple(map(slice, tensor.shape))] = tensor
    elif isinstance(source, SPPF):
        embed_module(source.reduce, target.reduce)
        embed_module(source.merge, target.merge, input_part_count=4)
    elif isinstance(source, nn.Sequential | nn.ModuleList) and not isinstance(source, Conv):
        children_by_type = defaultdict(list)
        for child in source:
            children_by_type[type(child)].append(child)
        for child in target:
            if candidates := children_by_type[type(child)]:
                embed_module(candidates.pop(0), child)
            elif isinstance(child, Bottleneck):
                *_, last_norm = (module for module in child.modules() if isinstance(module, nn.BatchNorm2d))
                last_norm.weight.zero_()
    else:
        for name, child in source.named_children():
            embed_module(child, target.get_submodule(name), input_part_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="the trained weights")
    parser.add_argument("config", help="a config that is at least as wide and deep")
    parser.add_argument("out", type=Path, help="the weights file to create")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists")
    torch.manual_seed(0)
    weights, experiment = Weights.read(args.weights), psyolo.get_config(args.config)
    metadata = weights.metadata.model_copy(update={"model": experiment.model})
    source, target = weights.build_model().eval(), metadata.build_model().eval()
    initialize_box_biases(target, "small")
    embed_module(source, target)

    images = torch.rand(1, 3, 128, 192)
    expected, actual = source(images), target(images)
    for name in ("box_regression", "class_logits"):
        values = getattr(expected, name)
        torch.testing.assert_close(getattr(actual, name)[:, : values.shape[1]], values, atol=1e-3, rtol=1e-3)
    Weights(target.state_dict(), metadata).save(args.out)


if __name__ == "__main__":
    main()
