"""An image processor of transformers, or timm's pretrained_cfg, as the settings of --image."""

from collections.abc import Mapping
from typing import Any

from ilc.folders.locate import CONFIG
from ilc.folders.settings import Reading, Settings, class_of, listed, preprocessor_of

_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_USUAL: Settings = {"do_resize": True, "size": 224, "resample": 2, "do_center_crop": False, "crop_size": 224}
_USUAL |= {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CROPS, _BICUBIC, _SHORTER = {"do_center_crop": True}, {"resample": 3}, {"default_to_square": False}
# A file leaves out its class's defaults, and the class says what a lone size means. Other classes have steps that no
# key shows, so they are declined.
CLASSES: dict[str, Settings] = {
    "Beit": _CROPS | _BICUBIC | {"size": 256},
    "Bit": _CROPS | _BICUBIC | _SHORTER | _CLIP,
    "Blip": _BICUBIC | _CLIP | {"size": 384},
    "CLIP": _CROPS | _BICUBIC | _SHORTER | _CLIP,
    "ConvNext": _SHORTER | {"size": 384, "crop_pct": 224 / 256},
    "DeiT": _CROPS | _BICUBIC | {"size": 256},
    "MobileNetV1": _CROPS | _SHORTER | {"size": 256},
    "MobileNetV2": _CROPS | _SHORTER | {"size": 256},
    "Segformer": _IMAGENET | {"size": 512},
    "Siglip": _BICUBIC,
    "ViT": {},
}
# They do not change the pixels that a model gets.
_BESIDE_THE_POINT = {"image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb", "device"}
_BESIDE_THE_POINT |= {"do_reduce_labels", "reduce_labels", "data_format", "default_to_square", "return_tensors"}
_BESIDE_THE_POINT |= {"_valid_processor_keys", "transformers_version", "disable_grouping", "input_data_format"}
_WARPED_FROM = 384  # ConvNeXt's processor crops only smaller images


def image_settings(reading: Reading, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if not any(len(shape) == 4 for shape in reading.inputs.values()):
        return given
    file, config = preprocessor_of(reading, "image_processor")
    if is_timm := not config and "pretrained_cfg" in reading.folder.read(CONFIG):
        file = CONFIG
    elif not config or "sampling_rate" in config:
        return given
    with reading.of(file) as whole:
        own, declined = _of_timm(whole["pretrained_cfg"]) if is_timm else _of_transformers(config)
    if declined:
        way_out = "the artifact takes the model's own input. --resize, --crop, --mean and --std make it take photos"
        reading.decline(file, ", ".join(declined), way_out if given is None else "the flags stand in for it")
    if declined and given is None:
        return None
    if given and "resize" in given and "crop" not in given and min(given["resize"]) < max(own.get("crop", [0])):
        del own["crop"]
    return reading.merged(file, own, given)


def _of_transformers(given: Settings) -> tuple[Settings, list[str]]:
    kind = class_of(given)
    if kind not in CLASSES:
        found = {name: given[f"image_{name}"] for name in ("mean", "std") if f"image_{name}" in given}
        return found if given.get("do_normalize") else {}, [f"the image processor {kind or 'with no name'}"]
    defaults = _USUAL | CLASSES[kind]
    config, own = defaults | given, Settings()
    declined = listed(given, (key for key in given.keys() - defaults.keys() - _BESIDE_THE_POINT if given[key]))
    if config["do_resize"]:
        if (size := _sides(config["size"], defaults.get("default_to_square", True))) is None:
            declined += listed(config, ["size"])
        elif "crop_pct" not in defaults or size[1:]:
            own["resize"] = size
        else:
            own |= {"resize": size * 2} if size[0] >= _WARPED_FROM else _cropping(size[0], config["crop_pct"])
        if config["resample"] in _INTERPOLATIONS:
            own["interpolation"] = _INTERPOLATIONS[config["resample"]]
        else:
            declined += listed(config, ["resample"])
    if config["do_center_crop"]:
        crop = _sides(config["crop_size"], is_square=True)
        if crop and all(side >= cut for side, cut in zip(own.get("resize", crop) * 2, crop, strict=False)):
            own["crop"] = crop
        else:  # it would pad
            declined += listed(config, ["crop_size"])
    if (scale := config["rescale_factor"] if config["do_rescale"] else 1) != _USUAL["rescale_factor"]:
        own["scale"] = scale
    return own | (
        {"mean": config["image_mean"], "std": config["image_std"]} if config["do_normalize"] else {}
    ), declined


def _sides(size: Any, is_square: bool) -> list[int] | None:
    """The shorter side, or the height and the width."""
    if not isinstance(size, dict):
        return size if isinstance(size, list) else [size] * (1 + is_square)
    keys = sorted(key for key, side in size.items() if side is not None)
    return [size[key] for key in keys] if keys in (["shortest_edge"], ["height", "width"]) else None


def _cropping(side: int, share: float) -> Settings:
    return {"resize": [int(side / share)], "crop": [side]}


def _of_timm(config: Settings) -> tuple[Settings, list[str]]:
    (_, height, width), own = config["input_size"], {name: config[name] for name in ("mean", "std")}
    checks = {"input_size": height == width, "crop_mode": config.get("crop_mode", "center") == "center"}
    checks["interpolation"] = config["interpolation"] in _INTERPOLATIONS.values()
    if declined := listed(config, (key for key, is_met in checks.items() if not is_met)):
        return own, declined
    return _cropping(height, config["crop_pct"]) | {"interpolation": config["interpolation"]} | own, []
