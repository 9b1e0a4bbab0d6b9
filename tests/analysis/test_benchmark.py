import torch

from psyolo.analysis.benchmark import PeakMemoryTracker, time_interleaved


def test_time_interleaved_alternates_pipelines_after_two_warmup_rounds():
    calls = []

    def make_pipeline(name):
        return [lambda _: calls.append(name) or name, lambda previous: calls.append(previous.upper())]

    times = time_interleaved([make_pipeline("a"), make_pipeline("b")], torch.device("cpu"), 0, 3)
    assert times.shape == (2, 3, 2)
    assert "".join(calls) == "aAbB" * 5


def test_peak_memory_excludes_views_and_freed_tensors():
    parameter = torch.zeros(100)
    with PeakMemoryTracker(parameter) as tracker:
        first = torch.ones(1000)
        second = first.view(10, 100) + parameter
        del first
        second = second.add_(1) * 2
    assert tracker.peak_bytes == 4 * (100 + 2 * 1000)
