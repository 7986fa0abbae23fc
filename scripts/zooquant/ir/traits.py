"""Operator traits: the sets of IR operator types that have a property in common."""

# Data movement
SQUEEZES = frozenset({"Squeeze", "Unsqueeze"})
RESHAPES = SQUEEZES | {"Reshape", "Flatten"}
"""Change the shape and keep the order of the elements."""
VIEWS = RESHAPES | {"Identity"}
"""The output is the input's buffer."""
PERMUTATIONS = VIEWS | {"Transpose"}
"""The output holds each input element once."""
INDEXING = frozenset({"Slice", "Gather", "Tile", "Expand", "DepthToSpace", "SpaceToDepth"})
"""Each output element is the input's element at an index that does not depend on the input's values."""
SCALE_PRESERVING = RESHAPES | INDEXING | {"Transpose", "MaxPool"}
"""In a quantized source model, the input and the output share their quantization parameters."""
LINEAR_DATA_MOVEMENT = INDEXING | {"GatherElements", "GatherND", "Concat", "Split", "Pad", "Resize"}
"""Each output element is a copy of an input element, a constant or an interpolation."""

# Layers
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
FULLY_CONNECTED = frozenset({"Gemm", "Linear"})
WEIGHTED = CONVOLUTIONS | FULLY_CONNECTED
"""Input 1 is a weight and input 2 a bias."""
WINDOWED = CONVOLUTIONS | {"MaxPool", "AveragePool"}
"""Have a kernel shape, strides, dilations and pads."""
GLOBAL_POOLS = frozenset({"GlobalAveragePool", "GlobalMaxPool"})
CHANNELS_FIRST = WINDOWED | GLOBAL_POOLS | {
    "BatchNormalization", "DepthToSpace", "InstanceNormalization", "LpPool", "LRN", "SpaceToDepth",
}  # fmt: skip
"""Require the channels on axis 1."""
SPATIAL_RESAMPLING = GLOBAL_POOLS | {"MaxPool", "AveragePool", "Resize", "ReduceMean", "ReduceMax"}
"""Over spatial axes, these commute with a positive factor per channel."""

# Elementwise operators
STEP_FUNCTIONS = frozenset({"Ceil", "Floor", "Round", "Sign"})
"""Piecewise constant."""
POSITIVELY_HOMOGENEOUS = frozenset({"Relu", "LeakyRelu", "PRelu", "Identity"})
"""f(a * x) = a * f(x) for a > 0."""
_COMMON_UNARY = STEP_FUNCTIONS | {
    "Abs", "Clip", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Mish", "Neg",
    "Pow", "Reciprocal", "Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Swish", "Tanh",
}  # fmt: skip
LOOKUP_TABLE_ACTIVATIONS = _COMMON_UNARY | {
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Celu", "Cosh", "Shrink", "Sinh", "Tan", "ThresholdedRelu",
}  # fmt: skip
"""Functions of the first input alone, if any other inputs are scalar constants."""
LAYOUT_AGNOSTIC = _COMMON_UNARY | {
    "Add", "And", "Cast", "Div", "Equal", "Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "Min",
    "Mod", "Mul", "Not", "Or", "PRelu", "Rsqrt", "SquaredDifference", "Sub", "Sum", "Where",
}  # fmt: skip
"""The elementwise operators through which the layout pass moves transposes."""

# Shape inference and constant folding
SHAPE_QUERIES = frozenset({"Shape", "Size"})
"""Depend on the input's shape, not on its values."""
DATA_DEPENDENT_SHAPE = frozenset(
    {"CropAndResize", "ExpandDims", "MaxUnpool", "Pad", "Range", "RemovePadding", "Unique"}
)
"""The `com.microsoft` operators whose output shape depends on input values."""
NONDETERMINISTIC = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

# Detection
BOX_SELECTION = frozenset({
    "NonMaxSuppression", "TopK", "DetectionOutput", "YoloDetectionOutput", "MulticlassNms", "MatrixNms",
    "DecodeBoxes", "YoloBox", "DetectionPostProcess", "CombinedNms",
})  # fmt: skip
"""Decode or select boxes: the start of a detector's post-processing."""
SCORE_RESHAPES = PERMUTATIONS - SQUEEZES
"""Skipped in the search for the Softmax that produces a detector's scores."""
