"""Settles the backbone and its first weights together, since either may be the user's and decide the other."""

from ml_collections import ConfigDict

from common import cluster
from common.config.editing import undecided
from common.io import hub
from common.io.errors import Refusal
from common.runs import stored
from common.runs.origin import find_origin
from common.runs.stored import StoredModel
from segmentation.auto import rules
from segmentation.auto.fingerprint import Fingerprint
from segmentation.auto.machine import Machine
from segmentation.auto.rules import Choice, Network
from segmentation.models.backbones import TRANSFORMERS
from segmentation.pretrained.formats import FORMATS, KNOWN
from segmentation.pretrained.sources import describe_source

_WEIGHTS = "init_from_pretrained_model"
_BACKBONE = "model.backbone"
_HEAD = "model.name", "model.width", "model.output_stride", "model.detail", "model.zoom"


def choose_start(config: ConfigDict, machine: Machine) -> Choice:
    left = undecided(config)
    if _WEIGHTS in left:
        return rules.backbone(machine) if _BACKBONE in left else rules.weights_for(config.model.backbone, machine)
    source = config.init_from_pretrained_model
    if not source:
        return rules.backbone_from_scratch()
    backbone = _backbone_of(config) if _BACKBONE in left else config.model.backbone
    return Choice({_BACKBONE: backbone, _WEIGHTS: source}, "The weights are for it.")


def find_source(config: ConfigDict) -> StoredModel | None:
    """What describes the first weights. Random ones are so much worse that they are never taken unasked."""
    if not config.init_from_pretrained_model:
        return None
    try:
        return find_origin(config, lambda source: describe_source(source, config.model.backbone))
    except Refusal as refusal:
        advice = "Or name a folder of weights, or start from random ones: --init_from_pretrained_model=''"
        raise Refusal(f"{refusal}\n  {advice}") from refusal


def describe_network(config: ConfigDict, source: StoredModel | None) -> Network:
    if config.model.backbone not in TRANSFORMERS:
        return Network(is_pretrained=bool(source), has_adapters=bool(config.lora.rank))
    vit = source.config.model.get("vit", config.model.vit) if source else config.model.vit
    return Network(bool(source), vit.layers, vit.width, has_adapters=bool(config.lora.rank))


def choose_head(config: ConfigDict, source: StoredModel | None, data: Fingerprint, network: Network) -> Choice:
    """One of Keel's own models, which alone have assets, brings its head unless the user has named another."""
    left = undecided(config)
    name = "" if "model.name" in left else config.model.name
    if source and source.assets and name in ("", source.config.model.name):
        return Choice({field: source.config[field] for field in _HEAD}, f"It is that of {source.name}.")
    has_detail = "model.detail" not in left and config.model.detail > 0
    return rules.head(data, network, name, needs_strides=has_detail or "model.output_stride" not in left)


def _backbone_of(config: ConfigDict) -> str:
    source = config.init_from_pretrained_model
    if cluster.from_leader(lambda: stored.is_workdir(source)):
        trained = find_source(config)
        assert trained
        return trained.config.model.backbone

    def by_arrays() -> str:
        arrays = hub.read_weights(source)
        return next(filter(None, (one.backbone_of(arrays) for one in FORMATS.values())), "")

    backbone = cluster.from_leader(by_arrays)
    if not backbone:
        raise Refusal(f"{source} does not hold weights for any of Keel's backbones. {KNOWN}")
    return backbone
