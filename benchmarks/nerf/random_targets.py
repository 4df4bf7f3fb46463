"""The default targets with random weights, for timing on a machine that cannot download the trained ones.

Each architecture is an attribute of this module, which makes `benchmarks.nerf.random_targets:resnet18` a target name.
"""

import functools

import timm

from nerfstudio_protect.aegis.recipe import DEFAULT_TARGETS
from nerfstudio_protect.aegis.targets import Classifier, Preprocessing


def create_random_classifier(architecture):
    network = timm.create_model(architecture)
    classes = [f"class {index}" for index in range(network.num_classes)]
    preprocess = Preprocessing(crop_fraction=network.default_cfg["crop_pct"])
    return Classifier(f"untrained {architecture}", network, preprocess, classes)


def __getattr__(name):
    if name not in DEFAULT_TARGETS:
        raise AttributeError(name)
    return functools.partial(create_random_classifier, name)
