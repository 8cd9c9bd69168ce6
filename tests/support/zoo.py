"""The configs of detectron2's model zoo as jobs that take a moment, with generated data and weights.

Images, batches and layers are shrunk. Heads, classes, data set names, metadata and schedules stay.
"""

import os
import pickle
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, instantiate
from detectron2.config import LazyCall as L
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data import transforms as T
from detectron2.data.datasets.coco import convert_to_coco_json
from detectron2.engine import DefaultTrainer, SimpleTrainer, default_setup, hooks
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators, SemSegEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model, build_resnet_backbone
from detectron2.modeling.backbone import BottleneckBlock, ResNet
from detectron2.structures import BoxMode
from omegaconf import OmegaConf
from PIL import Image
from torchvision.datasets import FakeData
from torchvision.models import resnet
from torchvision.transforms import ToTensor

ROOT = Path(model_zoo.__file__).parent / "configs"
_SIDE = 64
_IMAGES = 4
_BOXES = [[2, 4, 30, 40], [34, 20, 62, 60]]

_SMALL_YACS = {
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.NUM_GROUPS": 1,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 32,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4,  # It has no backward pass on the CPU.
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 8,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 2,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_BOX_HEAD.CONV_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 32,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (32,),
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "INPUT.MIN_SIZE_TRAIN": (_SIDE, _SIDE),
    "INPUT.MIN_SIZE_TEST": _SIDE,
    "INPUT.CROP.ENABLED": False,  # Cropping polygons needs shapely.
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "TEST.AUG.ENABLED": False,
    "TEST.EXPECTED_RESULTS": [],
    "OUTPUT_DIR": "out",
}


def names():
    """Return the path of each config that is a whole job, and not a part of others."""
    files = [file for file in ROOT.rglob("*") if file.suffix in (".yaml", ".py")]
    paths = [str(file.relative_to(ROOT)) for file in files if not file.name.startswith("Base-")]
    return sorted(path for path in paths if not path.startswith("common/"))


def load(name, monkeypatch):
    """Return a shrunk config, whose data sets now have generated records in the working directory."""
    cfg = model_zoo.get_config(name)
    if isinstance(cfg, CfgNode):
        for alias in (int, float):  # The 0.6 release's `SemSegEvaluator` needs them.
            monkeypatch.setattr(np, alias.__name__, alias, raising=False)
        _shrink_yacs(cfg)
        training_sets = cfg.DATASETS.TRAIN
        test_sets = cfg.DATASETS.TEST
    elif "mapper" in cfg.dataloader.train:
        _shrink_lazy_detector(cfg)
        training_sets = [cfg.dataloader.train.dataset.names]
        test_sets = [cfg.dataloader.test.dataset.names]
    else:
        _shrink_classifier(cfg)
        return cfg
    records = {dataset: _generate_records(dataset) for dataset in [*training_sets, *test_sets]}
    for dataset, each in records.items():
        monkeypatch.setitem(DatasetCatalog.data, dataset, each.copy)
    if isinstance(cfg, CfgNode) and cfg.MODEL.LOAD_PROPOSALS:
        cfg.DATASETS.PROPOSAL_FILES_TRAIN = [_write_proposals(each) for each in training_sets]
        cfg.DATASETS.PROPOSAL_FILES_TEST = [_write_proposals(each) for each in test_sets]
    _write_weights(cfg)
    return cfg


def class_counts(cfg):
    """Return the number of classes of each of the model's heads, by its key in the config."""
    if not isinstance(cfg, CfgNode):
        keys = ["model.num_classes", "model.roi_heads.num_classes", "model.sem_seg_head.num_classes"]
        counts = {key: OmegaConf.select(cfg, key) for key in keys}
        return {key: count for key, count in counts.items() if count}
    heads_by_architecture = {
        "GeneralizedRCNN": ["ROI_HEADS"],
        "PanopticFPN": ["ROI_HEADS", "SEM_SEG_HEAD"],
        "ProposalNetwork": [],
        "RetinaNet": ["RETINANET"],
        "SemanticSegmentor": ["SEM_SEG_HEAD"],
    }
    heads = heads_by_architecture[cfg.MODEL.META_ARCHITECTURE]
    return {f"MODEL.{head}.NUM_CLASSES": cfg.MODEL[head].NUM_CLASSES for head in heads}


def set_key(cfg, key, value):
    if isinstance(cfg, CfgNode):
        cfg.merge_from_list([key, value])
    else:
        OmegaConf.update(cfg, key, value)


class Interrupted(BaseException):
    """Ends a training whose schedule is far longer."""


def _interrupt(trainer):
    raise Interrupted


def train_one_step(cfg):
    """Begin to train as `train_net.py` or `lazyconfig_train_net.py` does."""
    default_setup(cfg, None)
    if isinstance(cfg, CfgNode):
        trainer = DefaultTrainer(cfg)
        trainer.resume_or_load(resume=False)
        arguments = []
    else:
        trainer = _lazy_trainer(cfg)
        arguments = [0, cfg.train.max_iter]
    trainer.register_hooks([hooks.CallbackHook(after_step=_interrupt)])
    with suppress(Interrupted):
        trainer.train(*arguments)


def _lazy_trainer(cfg):
    model = instantiate(cfg.model)
    cfg.optimizer.params.model = model
    trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
    checkpointer = DetectionCheckpointer(model, cfg.train.output_dir, trainer=trainer)
    scheduler = hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))
    trainer.register_hooks([scheduler, hooks.PeriodicCheckpointer(checkpointer, **cfg.train.checkpointer)])
    checkpointer.resume_or_load(cfg.train.init_checkpoint, resume=False)
    return trainer


def evaluate(cfg):
    """Evaluate as `train_net.py --eval-only` does, but without the panoptic evaluator."""
    default_setup(cfg, None)
    model = build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    (dataset,) = cfg.DATASETS.TEST
    metadata = MetadataCatalog.get(dataset)
    evaluators = []
    if metadata.evaluator_type != "sem_seg":
        convert_to_coco_json(dataset, metadata.json_file)
        evaluators.append(COCOEvaluator(dataset, output_dir=cfg.OUTPUT_DIR))
    if metadata.get("stuff_classes"):
        evaluators.append(SemSegEvaluator(dataset, output_dir=cfg.OUTPUT_DIR))
    DefaultTrainer.test(cfg, model, DatasetEvaluators(evaluators))


# Shrinking.


def _shrink_yacs(cfg):
    for key, value in _SMALL_YACS.items():
        set_key(cfg, key, value)
    if cfg.MODEL.RESNETS.NORM == "GN":
        cfg.MODEL.RESNETS.WIDTH_PER_GROUP = 32


def _shrink_lazy_detector(cfg):
    cfg.train.output_dir = "out"
    cfg.dataloader.train.update(total_batch_size=2, num_workers=0)
    cfg.dataloader.train.mapper.augmentations = [L(T.RandomFlip)()]
    backbone = cfg.model.backbone.get("bottom_up", cfg.model.backbone)
    if "stages" in backbone:
        backbone.stages = L(_thin_stages)(norm=backbone.stages.norm)
    else:  # A RegNet.
        backbone.update(depth=4, w_0=8, w_a=16, w_m=1.5, group_width=8)
    if "roi_heads" not in cfg.model:
        cfg.model.head.conv_dims = [32]
        cfg.model.head.norm = ""  # The 0.6 release cannot build FCOS's GN under a recent torch.
        return
    heads = cfg.model.roi_heads
    heads.batch_size_per_image = 4
    if "res5" in heads:
        heads.res5.update(bottleneck_channels=8, out_channels=32)
    if "box_head" in heads:
        heads.box_head.fc_dims = [8, 1024]
        heads.box_head.conv_dims = [8] * len(heads.box_head.conv_dims)
    for key in ("mask_head", "keypoint_head"):
        if key in heads:
            heads[key].conv_dims = [8, 8]


def _thin_stages(norm):
    """Return stages of one thin block each, with the outputs of a ResNet-50's."""
    widths = [64, 256, 512, 1024, 2048]
    return [
        ResNet.make_stage(
            BottleneckBlock,
            1,
            in_channels=widths[index],
            out_channels=widths[index + 1],
            bottleneck_channels=8,
            stride=2 if index else 1,
            norm=norm,
        )
        for index in range(4)
    ]


def _shrink_classifier(cfg):
    cfg.train.output_dir = "out"
    # The config holds a built model, whose every weight `default_setup` would write as YAML.
    cfg.model.model = L(resnet.ResNet)(block=resnet.Bottleneck, layers=[1] * 4, width_per_group=8)
    cfg.dataloader.train.update(batch_size=2, num_workers=0)
    for loader in (cfg.dataloader.train, cfg.dataloader.test):
        loader.dataset = L(FakeData)(
            size=_IMAGES, image_size=(3, _SIDE, _SIDE), num_classes=1000, transform=L(ToTensor)()
        )


# Data.


def _generate_records(dataset):
    """Return records with the kinds of label that a built-in data set has, and its first and last class."""
    metadata = MetadataCatalog.get(dataset)
    folder = Path("data", dataset)
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    for number in range(_IMAGES):
        file = folder / f"{number}.png"
        Image.fromarray(np.random.randint(0, 256, (_SIDE, _SIDE, 3), np.uint8)).save(file)
        record = {"file_name": str(file), "image_id": number, "height": _SIDE, "width": _SIDE}
        if metadata.evaluator_type != "sem_seg":
            ids = [0, len(metadata.thing_classes) - 1]
            record["annotations"] = [_object(*pair, metadata) for pair in zip(_BOXES, ids, strict=True)]
        if metadata.get("stuff_classes") and metadata.evaluator_type != "cityscapes_instance":
            record["sem_seg_file_name"] = _write_label_image(folder / f"labels{number}.png", metadata)
        records.append(record)
    return records


def _object(box, class_id, metadata):
    left, top, right, bottom = box
    annotation = {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": class_id, "iscrowd": 0}
    if metadata.evaluator_type != "pascal_voc":
        annotation["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
    if metadata.get("keypoint_names"):
        annotation["keypoints"] = [left + 5, top + 5, 2] * len(metadata.keypoint_names)
    return annotation


def _write_label_image(file, metadata):
    labels = np.zeros((_SIDE, _SIDE), np.uint8)
    labels[20:40] = len(metadata.stuff_classes) - 1
    labels[40:50] = metadata.ignore_label
    Image.fromarray(labels).save(file)
    return str(file)


def _write_proposals(dataset):
    content = {
        "ids": list(range(_IMAGES)),
        "boxes": [np.float32(_BOXES)] * _IMAGES,
        "objectness_logits": [np.float32([2, 1])] * _IMAGES,
    }
    file = Path("data", dataset, "proposals.pkl")
    file.write_bytes(pickle.dumps(content))
    return str(file)


# Weights.


def _write_weights(cfg):
    """Replace the config's URL of weights by a file of the same format, with the same parts of a model."""
    is_yacs = isinstance(cfg, CfgNode)
    url = cfg.MODEL.WEIGHTS if is_yacs else cfg.train.init_checkpoint
    if not url:
        return
    file = os.path.basename(url)
    if "ImageNetPretrained" in url:
        file = file.removesuffix(".pkl") + ".pkl"
        Path(file).write_bytes(pickle.dumps(_caffe2_blobs(_trained(_backbone(cfg)))))
    elif url.endswith(".pyth"):
        torch.save({"model_state": _trained(_backbone(cfg))}, file)
    else:
        source = cfg.clone()
        if "COCO-InstanceSegmentation" in url:
            source.MODEL.ROI_HEADS.NUM_CLASSES = 80
        arrays = {key: each.numpy() for key, each in _trained(build_model(source)).items()}
        Path(file).write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    set_key(cfg, "MODEL.WEIGHTS" if is_yacs else "train.init_checkpoint", file)


def _backbone(cfg):
    if not isinstance(cfg, CfgNode):
        return instantiate(cfg.model.backbone.get("bottom_up", cfg.model.backbone))
    whole = cfg.clone()
    whole.MODEL.RESNETS.OUT_FEATURES = ["res5"]  # A C4 model takes that stage into its ROI heads.
    return build_resnet_backbone(whole, ShapeSpec(channels=3))


def _trained(model):
    """Return weights that hold no initial constant, and that keep a deep model's outputs small."""
    weights = model.state_dict()
    for key, values in weights.items():
        if values.dim() == 1:
            values += torch.rand_like(values) / 100
        if key.endswith("norm.weight"):
            values /= 2
    return weights


def _caffe2_blobs(weights):
    """Name a ResNet's weights as the zoo's ImageNet classifiers do, which have no running statistics."""
    blobs = {"fc1000_w": np.zeros((1000, 8), np.float32), "fc1000_b": np.zeros(1000, np.float32)}
    renames = [
        (r"stem\.conv1\.norm", "res_conv1.norm"),
        (r"stem\.", ""),
        (r"\.shortcut", ".branch1"),
        (r"\.conv1", ".branch2a"),
        (r"\.conv2", ".branch2b"),
        (r"\.conv3", ".branch2c"),
        (r"norm\.weight", "bn_s"),
        (r"norm\.bias", "bn_b"),
        (r"weight", "w"),
        (r"\.", "_"),
    ]
    for key, values in weights.items():
        if key.endswith(("weight", "bias")):
            for pattern, replacement in renames:
                key = re.sub(pattern, replacement, key)
            blobs[key] = values.numpy()
    return blobs
