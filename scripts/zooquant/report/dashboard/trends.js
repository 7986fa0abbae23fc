// Charts over the runs of the history.

const STATUS_LABELS = { pass: "passed", fail: "failed", error: "did not run" };

const makeRunAxis = () => ({
  title: "run",
  dtick: Math.ceil(DATA.runs.length / 10),
  range: [0.5, DATA.runs.length + 0.5],
});

/** A click on a run compares it with the run before. */
function compareWithPreviousRun(runNumber, row) {
  if (runNumber > 1) location.hash = getCompareLink(DATA.runs[runNumber - 2].run, DATA.runs[runNumber - 1].run, row);
}

function renderStatusChart() {
  const traces = Object.entries(STATUS_LABELS).map(([status, name]) => ({
    type: "bar",
    name,
    marker: { color: getColor(status) },
    hoverinfo: "text",
    x: DATA.runs.map((_, index) => index + 1),
    y: DATA.runs.map((run) => run[status] ?? 0),
    hovertext: DATA.runs.map((run) => formatHoverText(`${run[status] ?? 0} ${name}`, formatRunLabel(run))),
  }));
  const yaxis = { title: "rows", dtick: DATA.rows.length < 6 ? 1 : null };
  const onSelect = (point) => compareWithPreviousRun(point.x);
  return renderChart(
    "Rows by status in each run",
    traces,
    { barmode: "stack", xaxis: makeRunAxis(), yaxis },
    { onSelect },
  );
}

function renderTrendChart(row, field, title) {
  const points = expandHistory(row);
  const makeTrace = (name, selected, key, style) => ({
    name,
    mode: selected.length > 40 ? "lines" : "lines+markers",
    hoverinfo: "text",
    x: selected.map((point) => point.runNumber),
    y: selected.map((point) => point[key]),
    hovertext: selected.map((point) =>
      formatHoverText(`${name}: ${formatFixed(point[key], 2)}`, formatRunLabel(point.run)),
    ),
    ...style,
  });
  const makeMarkers = (name, predicate, marker) =>
    makeTrace(name, points.filter(predicate), field, { mode: "markers", marker });
  const traces = [
    field === "score" &&
      row.labels !== "float" &&
      makeTrace("float", points, "floatScore", { line: { color: getColor("muted"), dash: "dot" } }),
    makeTrace("quantized", points, field, { line: { color: getColor("accent") } }),
    makeMarkers("failed", (point) => point.status === "fail", { color: getColor("fail"), size: 9 }),
    makeMarkers("accepted", (point) => row.accepted.includes(point.run.run), {
      color: getColor("pass"),
      size: 15,
      symbol: "circle-open",
      line: { width: 2 },
    }),
  ];
  // Include ±2 % of the last value, so that a 0.1 dB change does not span the axis.
  const last = points.findLast((point) => point[field] != null)?.[field] ?? 0;
  const yaxis = { title: escapeMarkup(title), autorangeoptions: { include: [0.98 * last, 1.02 * last] } };
  const options = { height: 230, onSelect: (point) => compareWithPreviousRun(point.x, row) };
  return renderChart(`${title} in each run`, traces, { xaxis: makeRunAxis(), yaxis }, options);
}

const listSqnrPoints = (row) => row.trend.filter((point) => point[2] != null);

/** Returns the change of a row's SQNR from its first result to its last. */
function getSqnrDrift(row) {
  const points = listSqnrPoints(row);
  return points.length ? points.at(-1)[2] - points[0][2] : null;
}

/** Plain SVG, since a table has hundreds of these. */
function renderSparkline(row) {
  const points = listSqnrPoints(row);
  if (!points.length || DATA.runs.length < 2) return null;
  const values = points.map((point) => point[2]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const y = (value) => (10 - (15 * (value - (low + high) / 2)) / Math.max(high - low, 6)).toFixed(1);
  const steps = points.map(([run, , value], index) => {
    const x = (2 + (76 * run) / DATA.runs.length).toFixed(1);
    return index ? `H${x}V${y(value)}` : `M${x} ${y(value)}`;
  });
  const label = `SQNR from ${formatDecibels(values[0])} to ${formatDecibels(values.at(-1))}`;
  return el(
    `svg.spark.${getDisplayStatus(row)}`,
    { viewBox: "0 0 82 20", role: "img", "aria-label": label },
    el("path", { d: `${steps.join("")}H78` }),
    el("circle", { cx: 78, cy: y(values.at(-1)), r: 2.5 }),
  );
}
