"""The ONNX nodes that turn a graph's predictions into a fixed number of detections."""

from typing import Any

from psyolo.backends.exported import EmbeddedNms

# `candidate_scores` [batch, anchors] is the best class score of each box that is kept, and 0 for the others.
_NMS_NODES = """
    best_scores = ReduceMax <keepdims = 1> (raw_scores, last_axis)
    score_rows = Transpose <perm = [0, 2, 1]> (best_scores)
    selected = NonMaxSuppression (raw_boxes, score_rows, max_count, nms_iou, min_score)
    selected_scores = GatherND (score_rows, selected)
    zero_rows = Mul (score_rows, zero)
    kept_rows = ScatterND (zero_rows, selected, selected_scores)
    candidate_scores = Squeeze (kept_rows, anchor_axis)
"""
_NMS_FREE_NODES = """
    candidate_scores = ReduceMax <keepdims = 0> (raw_scores, last_axis)
"""
# The scores are padded because an input can have fewer anchors than `max_count`.
_SELECTION_NODES = """
    padded_scores = Pad (candidate_scores, pads)
    top_scores, top_indices = TopK <axis = 1> (padded_scores, max_count)
    is_valid = Greater (top_scores, min_score)
    scores = Where (is_valid, top_scores, zero)
    indices = Where (is_valid, top_indices, zero_index)
    index_rows = Unsqueeze (indices, last_axis)
    top_boxes = GatherND <batch_dims = 1> (raw_boxes, index_rows)
    is_valid_row = Unsqueeze (is_valid, last_axis)
    boxes = Where (is_valid_row, top_boxes, zero)
    class_scores = GatherND <batch_dims = 1> (raw_scores, index_rows)
    top_labels = ArgMax <axis = 2, keepdims = 0> (class_scores)
    labels = Where (is_valid, top_labels, no_label)
    valid_flags = Cast <to = 7> (is_valid)
    counts = ReduceSum <keepdims = 0> (valid_flags, anchor_axis)
"""


def append_nms(proto: Any, settings: EmbeddedNms) -> None:
    """Replace the outputs of the onnx.ModelProto `proto` with those of class-agnostic NMS, in place.

    They are `boxes` [batch, K, 4], `scores` and `labels` [batch, K], and `counts` [batch], where K is
    `settings.max_detections`. Rows are sorted by descending score. Padding is 0, with label -1.
    """
    import onnx

    graph, count = proto.graph, settings.max_detections
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    nms_iou = settings.nms_iou or 1e-9  # OpenVINO also suppresses at equality, so at 0 it would keep one box
    suffix = onnx.parser.parse_graph(f"""
        nms () => (float[{batch}, {count}, 4] boxes, float[{batch}, {count}] scores,
                   int64[{batch}, {count}] labels, int64[{batch}] counts)
        <int64[1] max_count = {{{count}}}, int64[4] pads = {{0, 0, 0, {count}}},
         float[1] min_score = {{{settings.min_score:.12f}}},
         float[1] nms_iou = {{{nms_iou:.12f}}},
         int64[1] anchor_axis = {{1}}, int64[1] last_axis = {{2}},
         float zero = {{0}}, int64 zero_index = {{0}}, int64 no_label = {{-1}}>
        {{ {_NMS_FREE_NODES if settings.nms_iou is None else _NMS_NODES} {_SELECTION_NODES} }}
    """)
    for index, node in enumerate(suffix.node):
        node.name = f"{node.op_type}_{index}"  # quantization selects nodes by name
    suffix = onnx.compose.add_prefix_graph(suffix, "nms/", rename_outputs=False)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"raw_{name}" if name in ("boxes", "scores") else name for name in names]
    used_names = {name for node in suffix.node for name in node.input}
    graph.node.extend(suffix.node)
    graph.initializer.extend(tensor for tensor in suffix.initializer if tensor.name in used_names)
    del graph.output[:]
    graph.output.extend(suffix.output)
