"""Training steps and batches for tests of TrainStep."""

import torch

import psyolo
from psyolo.config.experiment import TrainConfig
from psyolo.data.augmenter import Augmenter
from psyolo.data.config import AugmentConfig
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import HostBatchLoader
from psyolo.losses.build import build_criterion
from psyolo.models.build import build_model
from psyolo.optim.scheduler import StepHyperparameters
from psyolo.training.initialization import initialize_box_biases
from psyolo.training.step import TrainStep

HYPERPARAMETERS = StepHyperparameters(lr=0.01, bias_lr=0.03, momentum=0.9, accumulation_steps=1)


def make_train_step(config_name="ps-yolo-n", **settings):
    """Return a CPU TrainStep with seeded weights, in fp32 unless the TrainConfig `settings` say otherwise."""
    experiment = psyolo.get_config(config_name)
    torch.manual_seed(0)
    model = build_model(experiment.model, 10)
    initialize_box_biases(model, "small")
    criterion = build_criterion(experiment.loss, model, mean_object_size=9)
    return TrainStep(model, criterion, TrainConfig(**{"precision": "fp32"} | settings), torch.device("cpu"))


def load_batches(dataset_root, epochs, image_size=128):
    """Return the batches of five images of `epochs` epochs."""
    images = ImageCache(read_split(dataset_root, "train"), image_size)
    images.populate_cache()
    return list(HostBatchLoader(Augmenter(images, AugmentConfig()), 5, 0, epochs).iterate_batches(0))
