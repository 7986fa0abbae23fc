"""The files of a TensorFlow SavedModel."""

import os
from pathlib import Path

GRAPH_FILE_NAME = "saved_model.pb"


def find_graph_file(model: str) -> str:
    """The graph file if `model` is a SavedModel directory, else `model`."""
    graph_path = os.path.join(model, GRAPH_FILE_NAME)
    return graph_path if os.path.exists(graph_path) else model


def get_variables_index(graph: str) -> Path:
    return Path(graph).parent / "variables" / "variables.index"


def list_variable_files(graph: str) -> list[str]:
    """Only files that exist, since a model may have no variables."""
    return sorted(map(str, get_variables_index(graph).parent.glob("variables.*")))
