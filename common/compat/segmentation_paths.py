"""Where the released names of `segmentation` now are."""

MODULES = {
    "segmentation.augment": ["segmentation.augment.crops"],
    "segmentation.balance": ["segmentation.loss.balance"],
    "segmentation.batches": ["segmentation.data.batches"],
    "segmentation.blocks": ["segmentation.data.blocks"],
    "segmentation.cityscapes": ["segmentation.metrics.cityscapes"],
    "segmentation.data": ["segmentation.compat.old_signatures", "segmentation.data.splits"],
    "segmentation.demo": ["segmentation.demo.streets"],
    "segmentation.exporting": ["segmentation.inference.exporting"],
    "segmentation.gallery": ["segmentation.metrics.gallery"],
    "segmentation.images": ["segmentation.images.files"],
    "segmentation.inference": ["segmentation.inference.predictor"],
    "segmentation.labels": ["segmentation.images.labels"],
    "segmentation.loss": ["segmentation.loss.pixelwise"],
    "segmentation.metrics": ["segmentation.metrics.iou"],
    "segmentation.models.timm": ["segmentation.pretrained.timm"],
    "segmentation.objective": ["segmentation.loss.objective", "segmentation.loss.terms"],
    "segmentation.predictions": ["segmentation.inference.predictions"],
    "segmentation.pretrained": ["segmentation.pretrained.sources"],
    "segmentation.segmenter": ["segmentation.inference.segmenter"],
    "segmentation.settings": ["segmentation.cli.flags", "segmentation.compat"],
    "segmentation.submission": ["segmentation.inference.submission"],
    "segmentation.train": ["segmentation.demo"],
}

RENAMED: dict[str, str] = {}
