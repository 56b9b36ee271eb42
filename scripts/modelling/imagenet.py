"""ImageNet classifiers from timm, with the photos that ship inside scikit-image."""

from importlib.resources import files

import timm
import torch
from PIL import Image

from modelling.network import Floats, Network

CHECKPOINTS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
}
SAMPLE_PHOTOS = ("chelsea.png", "coffee.png")
CALIBRATION_PHOTOS = (
    *SAMPLE_PHOTOS,
    "astronaut.png",
    "brick.png",
    "camera.png",
    "coins.png",
    "grass.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)


def load(name: str, *, pretrained: bool) -> Network:
    """The named network, with its published weights or with seeded random ones."""
    torch.manual_seed(0)
    module = timm.create_model(CHECKPOINTS[name], pretrained=pretrained)
    calibration = _photos(module, CALIBRATION_PHOTOS)
    if not pretrained:
        # With untrained statistics the activations fade to nothing within a few layers.
        torch.optim.swa_utils.update_bn([torch.from_numpy(calibration)], module)
    return Network(module.eval(), calibration, _photos(module, SAMPLE_PHOTOS))


def _photos(module: torch.nn.Module, names: tuple[str, ...]) -> Floats:
    """The photos resized, cropped and normalized as the network's checkpoint asks."""
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    photos = (Image.open(str(files("skimage.data") / name)).convert("RGB") for name in names)
    images: Floats = torch.stack([prepare(photo) for photo in photos]).numpy()
    return images
