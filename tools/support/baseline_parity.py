"""The baseline's side of parity.py. It only calls Ultralytics, and contains none of its code."""

import torch
import ultralytics
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from support.layers import list_layers, pop_gradients


def run_batches(inputs_path: str, results_path: str) -> str:
    """Save the outputs, assignments, losses and gradients of the saved batches, and return the version."""
    torch.set_num_threads(1)
    inputs = torch.load(inputs_path)
    model = DetectionModel("yolo11n.yaml", nc=inputs["num_classes"], verbose=False)
    model.args = get_cfg()
    layers = list_layers(model, model.model[-1])
    for layer, state_dict in zip(layers, inputs["layers"], strict=True):
        layer.load_state_dict(state_dict)
    criterion, assignments = model.init_criterion(), []
    criterion.assigner.register_forward_hook(lambda module, arguments, result: assignments.append(result))

    results = []
    for batch in inputs["batches"]:
        level_outputs = model.train()(batch["img"])
        total_loss, losses = criterion(level_outputs, batch)
        total_loss.backward()
        _, target_boxes, class_targets, *_ = assignments.pop()
        results.append(
            {
                "outputs": torch.cat([output.detach().flatten(2) for output in level_outputs], 2).mT,
                "class_targets": class_targets,
                "target_boxes_in_strides": target_boxes,
                "losses": losses,
                "gradients": pop_gradients(layers),
            }
        )
    torch.save(results, results_path)
    return ultralytics.__version__
