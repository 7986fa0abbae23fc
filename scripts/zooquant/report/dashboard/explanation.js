// Why a row did not pass, and how it differs from its baseline.

const hasChanged = (row) => ["regressed", "improved", "changed"].includes(row.change);

/** Returns [term, description] pairs. `renderLayer` renders a tensor's name. */
function listChanges(row, renderLayer = renderName) {
  const describeFigure = (title, field, current, unit, digits) => {
    const [size, low, high] = ["", "_low", "_high"].map((suffix) => row[`${field}_change${suffix}`]);
    const interval = low == null ? "no interval" : `95 % interval ${formatInterval(low, high, digits)}`;
    const transition = `${formatFixed(current - size, digits)} → ${formatFixed(current, digits)}${unit}`;
    return [title, size && [el("b", transition), el("span.muted", ` (${formatSigned(size, digits)}, ${interval})`)]];
  };
  const isSqnrSignificant = row.sqnr_db_change_low * row.sqnr_db_change_high > 0;
  return [
    describeFigure(getMetricLabel(row), "score", row.quantized_score, "", 2),
    describeFigure("SQNR", "sqnr_db", row.sqnr_db, " dB", 1),
    isSqnrSignificant ? [] : describeFigure("Typical SQNR", "typical_sqnr_db", row.typical_sqnr_db, " dB", 1),
    ...(row.resource_changes ?? []).map(({ column, before, after }) => [
      COST_TITLES[column] ?? column,
      el("b", `${before.toLocaleString("en")} → ${after.toLocaleString("en")}`),
    ]),
    ["What changed", row.cause ?? "nothing that is recorded"],
    ["First layer to move", row.first_moved_layer && renderLayer(row.first_moved_layer)],
  ];
}

function renderExplanation(row, renderLayer) {
  if (row.status === "error") {
    return renderDefinitions([
      ["Step", row.stage],
      ["Cause", row.message],
    ]);
  }
  if (row.stage === "report") {
    return renderDefinitions([
      ["Result", "It ran and met its limits, but it could not be compared with its baseline."],
      ["Cause", row.message],
    ]);
  }
  const changes = hasChanged(row)
    ? [
        ["Since", row.baseline_run ? describeRun(row.baseline_run) : row.named_baseline],
        ...listChanges(row, renderLayer),
      ]
    : [];
  if (row.status === "pass") return renderDefinitions(changes);
  const advice = ["Advice", row.advice];
  return renderDefinitions(
    row.change === "regressed"
      ? [...changes, ["Also missed", row.missed], advice]
      : [["Missed", row.missed ?? row.message], ...changes, advice],
  );
}

/** The change that was accepted with the row's baseline. Older history files have only its message. */
function renderAcceptance({ acceptance }, renderLayer) {
  const hasColumns = acceptance.causes != null;
  return renderDefinitions([
    ["Accepted in", describeRun(acceptance.run)],
    ...(hasColumns ? listChanges(acceptance, renderLayer) : [["Change", acceptance.message ?? acceptance.change]]),
  ]);
}
