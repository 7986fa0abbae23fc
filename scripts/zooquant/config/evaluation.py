"""How a model's outputs are scored."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from zooquant.config.dataset import Dataset
from zooquant.config.fields import AnyCase, Names, Numbers, UserPath
from zooquant.settings import Settings

TaskName = Literal[
    "classification", "detection", "segmentation", "restoration", "embedding", "binary", "language_model", "ctc"
]


class Detection(Settings):
    """How outputs become boxes; docs/config.md describes each head."""

    head: Annotated[Literal["yolov3", "yolov5", "yolov8", "ssd", "detection_output", "boxes", "tflite"], AnyCase]
    """The output format. Required."""
    outputs: Names = ()
    """The outputs that the head reads, if not all of them in order."""
    anchors: tuple[Numbers, ...] = ()
    """For `yolov3`: widths and heights in input pixels, one list for each output."""
    scale_xy: Numbers = (1,)
    """For `yolov3`: the factor on a box centre's offset in its grid cell; one value, or one per output."""
    units: Annotated[Literal["relative", "pixels"] | None, AnyCase] = None
    """The units of box coordinates. YOLO heads default to `pixels` of the input, the others to `relative`, 0..1."""
    background: int | None = None
    """The index of the background class."""
    classes: tuple[int, ...] = ()
    """The label of each of the model's classes. Only these labels are scored."""
    score_threshold: float = 0.01
    """Boxes with a lower score are discarded."""
    label_threshold: float = 0.3
    """Without labels, the float run's boxes with at least this score are the objects."""
    nms_iou: float = 0.45
    """The IoU threshold of non-maximum suppression."""
    metric: Annotated[Literal["map50", "map"], AnyCase] = "map50"
    """`map50` is PASCAL VOC's all-point average precision at IoU 0.5; `map` is COCO's."""


class Scoring(Settings):
    task: Annotated[TaskName | None, AnyCase] = None
    """By default detection if `detection` is given, else classification."""
    labels: UserPath | None = None
    """The label file or directory. Without labels, the float run's predictions serve as labels."""
    metric: str | None = None
    """A plugin's metric, in place of the task's own."""
    output: str | None = None
    """The output to score; by default the first."""
    label_offset: int = 0
    """The number of the model's classes before label 0, such as a background class."""
    detection: Detection | None = None
    """How outputs are decoded into boxes."""
    ignore_label: int = 255
    """Segmentation: pixels with this label do not count."""
    peak: float = 1
    """Restoration: the output value of a white pixel."""
    border: NonNegativeInt = 0
    """Restoration: pixels left out at each edge."""
    threshold: float = Field(default=0.5, gt=0, lt=1)
    """Binary: the probability from which a frame is accepted. Logits pass through a sigmoid first."""
    blank: int = 0
    """CTC: the index of the blank class; -1 is the last."""
    alphabet: UserPath | None = None
    """CTC: a text file with each class's symbol on a line. Required for labels that are text."""
    layer_samples: PositiveInt = 32
    """The number of samples on which layers are compared. Outputs are compared on all."""

    @model_validator(mode="after")
    def _check_detection_head(self) -> Self:
        if self.task == "detection" and not self.detection:
            raise ValueError("task 'detection' needs 'detection: {head: ...}'")
        return self

    def list_label_files(self) -> list[str]:
        return list(filter(None, (self.labels, self.alphabet)))

    def select_head_settings(self) -> Scoring:
        """Returns only the settings that weight output errors during quantization."""
        detection = self.detection
        if not detection or detection.head != "yolov3":
            return Scoring()
        return Scoring(detection=Detection(head=detection.head, outputs=detection.outputs, anchors=detection.anchors))

    @property
    def kind(self) -> str:
        return self.task or ("detection" if self.detection else "classification")


class Evaluation(Dataset, Scoring):
    pass
