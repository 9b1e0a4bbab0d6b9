import torch

from tests.losses.test_dense_criterion import make_blank_batch, make_criterion, make_objects, make_output


def test_criterion_compiles_to_one_graph_with_dynamic_target_count_and_capacity():
    criterion = make_criterion(nwd=True, assigner_min_size=12)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled_criterion = torch.compile(criterion, backend=record_graph, fullgraph=True)
    for target_count in (5, 1100, 2100):
        batch, output = make_blank_batch(make_objects([target_count, 3])), make_output(2)
        arguments = output, batch.targets, criterion.compute_capacity(batch)
        torch.testing.assert_close(compiled_criterion(*arguments).losses, criterion(*arguments).losses)
    assert len(graphs) == 2  # static shapes first, then dynamic ones for all further batches
