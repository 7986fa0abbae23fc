"""The columns of the Parquet reports; docs/reports.md and docs/regressions.md explain them."""

import pyarrow as pa

from zooquant.config.limits import RESOURCE_COLUMNS

STRING, FLOAT, INTEGER, BOOLEAN = pa.string(), pa.float64(), pa.int64(), pa.bool_()

COST_COLUMNS = ["weight_bytes", *RESOURCE_COLUMNS]
"""Sizes and cycles, of which less is better."""
_CHANGE = pa.schema(
    {
        **dict.fromkeys(["change", "baseline_run", "named_baseline"], STRING),
        **{
            f"{figure}_change{end}": FLOAT
            for figure in ("sqnr_db", "typical_sqnr_db", "score")
            for end in ("", "_low", "_high")
        },
        "resource_changes": pa.list_(pa.struct({"column": STRING, "before": INTEGER, "after": INTEGER})),
        "causes": pa.list_(STRING),
        **dict.fromkeys(["cause", "first_moved_layer"], STRING),
    }
)
CHANGE_COLUMNS = _CHANGE.names
"""The columns that the comparison with the baseline fills."""
_ROW_KEY = dict.fromkeys(["model", "target"], STRING)

VERSION = 1
# Users keep history/ for years. A column may be added, but none may go or change its type or meaning.
HISTORY = pa.schema(
    {
        **dict.fromkeys(["model", "target", "format", "status", "stage", "message"], STRING),
        "samples": INTEGER,
        **dict.fromkeys(["sqnr_db", "typical_sqnr_db", "cosine", "top1_agreement"], FLOAT),
        "metric": STRING,
        **dict.fromkeys(["float_score", "quantized_score"], FLOAT),
        "labels": STRING,
        "higher_is_better": BOOLEAN,
        **dict.fromkeys(["integer_mac_share", "wide_mac_share", "float_ms", "simulate_ms"], FLOAT),
        **dict.fromkeys(COST_COLUMNS, INTEGER),
        **dict.fromkeys(["verified", "sweep", "missed"], STRING),
        "within_limits": BOOLEAN,
        **dict(zip(_CHANGE.names, _CHANGE.types, strict=True)),
        "schema_version": INTEGER,
        **dict.fromkeys(["event", "run"], STRING),
        "time": pa.timestamp("us", "UTC"),
        **dict.fromkeys(["label", "git_commit", "tools", "settings"], STRING),
        **dict.fromkeys(["model_hash", "calibration_hash", "evaluation_hash", "settings_hash", "result_hash"], STRING),
        **dict.fromkeys(["sqnr_db_folds", "typical_sqnr_db_folds", "score_folds"], pa.list_(pa.float32())),
        "layer_errors": pa.list_(pa.struct({"tensor": STRING, "sqnr_db": pa.float32(), "scale": pa.float32()})),
    }
)
_DETAILS = pa.schema(
    {
        "worst_output": STRING,
        "shape_mismatches": INTEGER,
        "step_sqnr_db": pa.list_(pa.float32()),
        "step_stride": INTEGER,
        **dict.fromkeys(["centered_sqnr_db", "discrete_agreement", "probability_sum_error", "chance_score"], FLOAT),
        **dict.fromkeys(["false_accept_rate", "float_false_accept_rate"], FLOAT),
        **dict.fromkeys(["false_reject_rate", "float_false_reject_rate"], FLOAT),
        "second_metric": STRING,
        **dict.fromkeys(["second_float_score", "second_quantized_score", "mean_bias"], FLOAT),
        **dict.fromkeys(["scored_on", "first_difference", "advice", "notes"], STRING),
        **dict.fromkeys(["macs", "float_weight_bytes", "peak_activation_bytes"], INTEGER),
        **dict.fromkeys(["float_operators", "custom_operators", "runtime_operators"], pa.list_(STRING)),
        "cpu_fallbacks": pa.list_(pa.struct(dict.fromkeys(["operator", "tensor", "reason"], STRING))),
        "verification_error": STRING,
        "suggestions": pa.list_(
            pa.struct({"config": STRING, "tensors": pa.list_(STRING), "gain_db": FLOAT, "cost": STRING})
        ),
        "worst_samples": pa.list_(
            pa.struct({"sample": STRING, "sqnr_db": FLOAT, "float_class": INTEGER, "quantized_class": INTEGER})
        ),
        "files": pa.list_(STRING),
        "sweep_config": STRING,
        "kept": BOOLEAN,
    }
)
ACCURACY = pa.schema([*HISTORY, *_DETAILS])
LAYERS = pa.schema(
    {
        **dict.fromkeys(["model", "target", "tensor", "node", "operator", "module"], STRING),
        "inputs": pa.list_(STRING),
        **dict.fromkeys(["position", "samples", "local_samples"], INTEGER),
        "is_output": BOOLEAN,
        "shape": pa.list_(INTEGER),
        "dtype": STRING,
        "scale": FLOAT,
        "zero_point": INTEGER,
        "in_float": BOOLEAN,
        **dict.fromkeys(["bits", "macs", "weight_bytes", "live_bytes"], INTEGER),
        **dict.fromkeys(["sqnr_db", "cosine", "correlation", "euclidean", "max_error", "baseline_sqnr_db"], FLOAT),
        **dict.fromkeys(["local_sqnr_db", "output_sqnr_db", "blame", "widening_gain_db", "clipped_share"], FLOAT),
        "histogram": pa.list_(INTEGER),
        **dict.fromkeys(["histogram_low", "histogram_high"], FLOAT),
    }
)
REMOVED = pa.schema(_ROW_KEY)
JOBS = pa.schema(
    {
        **dict.fromkeys(["model", "step", "job"], STRING),
        **dict.fromkeys(["seconds", "cpu_seconds", "peak_mb"], FLOAT),
        "used_by": pa.list_(pa.struct(_ROW_KEY)),
    }
)
SPECS = pa.schema(
    {
        **dict.fromkeys(["model", "spec", "case", "status", "message"], STRING),
        **dict.fromkeys(["operators", "float_operators"], pa.list_(STRING)),
        "elements": INTEGER,
        "tolerance_share": FLOAT,
    }
)
