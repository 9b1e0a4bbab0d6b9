"""A backend that predicts a dataset's classes with a model that has other ones."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from psyolo.backends.base import Backend
from psyolo.data.split import ClassMapping, map_class_names
from psyolo.errors import UserError
from psyolo.structures import Predictions

logger = logging.getLogger(__name__)


class ClassMappedBackend:
    """Predicts `class_names`, each with the maximum score of the model's classes that `class_map` gives it.

    Scores are merged before NMS, so that an object is not detected once per merged class.
    """

    def __init__(self, backend: Backend, class_map: ClassMapping, class_names: Sequence[str]) -> None:
        self.backend, self.requires_nms = backend, backend.requires_nms
        self.name, self.device, self.precision = backend.name, backend.device, backend.precision
        self.input_shape, self.embedded_nms = backend.input_shape, backend.embedded_nms
        self.metadata = backend.metadata.model_copy(update={"class_names": tuple(class_names)})
        mapped_names, label_map = map_class_names(backend.metadata.class_names, class_map)
        labels = {name.casefold(): label for label, name in enumerate(mapped_names)}
        if missing_names := [name for name in class_names if name.casefold() not in labels]:
            raise UserError(
                f"After `class_map`, the weights detect {', '.join(mapped_names) or 'nothing'}, but the "
                f"dataset also has {', '.join(missing_names)}. Rename or drop those classes."
            )
        scored_labels = [labels[name.casefold()] for name in class_names]
        if unused_names := [name for label, name in enumerate(mapped_names) if label not in scored_labels]:
            logger.info(f"Not scored, because the dataset lacks them: {', '.join(unused_names)}")
        self._source_labels = [np.flatnonzero(label_map == label).tolist() for label in scored_labels]

    def __call__(self, images: Any) -> Predictions:
        boxes, scores = self.backend(images)
        library: Any = np if isinstance(scores, np.ndarray) else torch
        columns = [library.amax(scores[..., labels], 2) for labels in self._source_labels]
        return Predictions(boxes, library.stack(columns, 2))
