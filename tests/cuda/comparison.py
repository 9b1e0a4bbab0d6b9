"""Comparison of tensors across devices and precisions."""

import contextlib

import torch

CPU = torch.device("cpu")


@contextlib.contextmanager
def forbid_synchronization(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def flatten_tensors(tensors):
    """Copy `tensors` into one float32 vector on the CPU."""
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors]).cpu()


def assert_relative_errors(actual, expected, tolerances):
    """Compare the tensors named in `tolerances` by relative L2 error. All errors are printed, for `-rP`."""
    errors = {
        name: float((actual[name] - expected[name]).norm() / expected[name].norm()) for name in tolerances
    }
    report = ", ".join(f"{name} {errors[name]:.1e} (tolerance {tolerances[name]:.0e})" for name in errors)
    print(report)
    assert all(errors[name] <= tolerances[name] for name in errors), report
