from psyolo.backends.quantization import GraphNode, find_output_nodes


def test_find_output_nodes_returns_last_convolution_and_decoding():
    nodes = [
        GraphNode("hidden_conv", "Conv", ["images"], ["features"]),
        GraphNode("activation", "Relu", ["features"], ["activations"]),
        GraphNode("output_conv", "Conv", ["activations"], ["logits"]),
        GraphNode("decoding", "Sigmoid", ["logits"], ["scores"]),
    ]
    assert set(find_output_nodes(nodes)) == {"output_conv", "decoding"}
