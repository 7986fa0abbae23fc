"""The results as JUnit XML: one test case for each model and target."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from zooquant.report import formatting
from zooquant.report.history import Result

TAGS = {"fail": "failure", "error": "error"}


def render_junit(results: Sequence[Result]) -> bytes:
    statuses = Counter(row["status"] for row in results)
    counts = {"tests": str(len(results)), "failures": str(statuses["fail"]), "errors": str(statuses["error"])}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "zooquant", **counts})
    for row in results:
        names = {
            "classname": formatting.replace_unprintable(row["model"]),
            "name": formatting.replace_unprintable(row["target"]),
        }
        seconds = (row.get("simulate_ms") or 0) * (row.get("samples") or 0) / 1000
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{seconds:.3f}")
        if row["status"] != "pass":
            message = formatting.replace_unprintable(row["message"])
            ElementTree.SubElement(case, TAGS[row["status"]], type=row["stage"], message=message).text = message
        figures = [
            f"{name}: {cell}"
            for name, cell in zip(formatting.HEADERS, formatting.format_cells(row), strict=True)
            if cell
        ]
        ElementTree.SubElement(case, "system-out").text = "\n".join(
            [*figures, formatting.replace_unprintable(row.get("notes") or "")]
        )
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
