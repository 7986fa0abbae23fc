// The view of a sweep: accuracy against size and cycles, and the config lines of the selected combination.

/** Returns the rows that no other row beats in accuracy without a higher cost, or in cost without a lower accuracy. */
function findParetoFront(rows, costColumn, getAccuracy) {
  const front = [];
  const ordered = rows.toSorted(
    (first, second) => first[costColumn] - second[costColumn] || getAccuracy(second) - getAccuracy(first),
  );
  for (const row of ordered) {
    const last = front.at(-1);
    const isTie = last && getAccuracy(row) === getAccuracy(last) && row[costColumn] === last[costColumn];
    if (!last || isTie || getAccuracy(row) > getAccuracy(last)) front.push(row);
  }
  return front;
}

/** Returns the accuracy columns to choose from, by name. The first is the default. */
function listAccuracyFigures(rows) {
  const scored = rows.filter((row) => row.quantized_score != null);
  const sqnr = { sqnr_db: { title: "SQNR, dB", sign: 1 } };
  if (new Set(scored.map(getMetricLabel)).size !== 1) return sqnr;
  const score = { quantized_score: { title: getMetricLabel(scored[0]), sign: getScoreSign(scored[0]) } };
  const areScoresEqual = new Set(scored.map((row) => row.quantized_score)).size === 1;
  return scored[0].labels === "float" || areScoresEqual ? { ...sqnr, ...score } : { ...score, ...sqnr };
}

function renderSweepView(rows, parameters) {
  const [{ sweep }] = rows;
  const figures = listAccuracyFigures(rows);
  const figure = Object.hasOwn(figures, parameters.accuracy) ? parameters.accuracy : Object.keys(figures)[0];
  const measured = rows.filter((row) => row[figure] != null);
  const countValues = (column) => measured.filter((row) => row[column] != null).length;
  const sizes = DATA.cost_columns.filter((column) => column.endsWith("_bytes") && countValues(column));
  const defaultSize = countValues("file_bytes") === measured.length ? "file_bytes" : sizes[0];
  const size = sizes.includes(parameters.size) ? parameters.size : defaultSize;
  const getAccuracy = (row) => figures[figure].sign * row[figure];
  const plots = [size, "npu_cycles"].filter(countValues).map((cost) => {
    const points = measured.filter((row) => row[cost] != null);
    const front = findParetoFront(points, cost, getAccuracy);
    return { cost, front, chart: renderParetoChart(points, front, cost, figure, figures[figure].title) };
  });

  const getLink = ({ model, target }) => buildLink({ ...parameters, model, target });
  const listFronts = (row) => plots.filter(({ front }) => front.includes(row)).map(({ cost }) => COST_TITLES[cost]);
  const makeKeyColumn = ([key], index) => ({
    title: key,
    text: true,
    value: (row) => listSweptValues(row)[index]?.[1] ?? "",
    render: (text, row) => (index ? renderName(text) : renderNameLink(text || "''", getLink(row))),
  });
  const columns = [
    ...listSweptValues(rows[0]).map(makeKeyColumn),
    ...[TARGET_COLUMN, STATUS_COLUMN, SQNR_COLUMN, SCORE_COLUMN],
    ...plots.map(({ cost }) => makeCostColumn(cost)),
    { title: "Pareto front", text: true, value: (row) => listFronts(row).join(", ") || null },
  ];
  // Equal scores are common on few samples, so the SQNR orders them.
  const ranked = measured.toSorted(
    (first, second) => getAccuracy(second) - getAccuracy(first) || second.sqnr_db - first.sqnr_db,
  );
  const table = renderTable(columns, [...new Set([...ranked, ...rows])], { maxRows: 25, getLink });
  const panel = el("section.card", { id: "combination" });

  function update({ model, target }) {
    const defaultRow = ranked.find((row) => row.status === "pass") ?? ranked[0] ?? rows[0];
    const row = rows.find((each) => each.model === model && each.target === target) ?? defaultRow;
    setChildren(panel, renderCombination(row));
    table.select(row);
    for (const { cost, chart } of plots) {
      const isPlotted = row[cost] != null && row[figure] != null;
      const annotation = { x: row[cost], y: row[figure], text: "selected", ax: 44, ay: 26, standoff: 8 };
      updateLayout(chart, { annotations: isPlotted ? [{ ...annotation, arrowcolor: getColor("muted") }] : [] });
    }
  }

  const controls = el(
    "div.toolbar",
    renderParameterChoice(
      "Accuracy",
      figure,
      Object.entries(figures).map(([column, { title }]) => [column, title]),
    ),
    renderParameterChoice(
      "Size",
      size,
      sizes.map((column) => [column, COST_TITLES[column]]),
    ),
  );
  const renderPlot = ({ cost, chart }) =>
    cost === "npu_cycles"
      ? renderCard("Accuracy against cycles", `${CYCLES_HINT}.`, chart)
      : renderCard("Accuracy against size", "Click a point for its config lines.", chart);
  const count = formatCount(new Set(rows.map((row) => row.model)).size, "combination");
  const content = [
    renderHeading(renderName(sweep), `A sweep of ${count}`, controls),
    el("div.pair.fill", plots.map(renderPlot), panel),
    withId("combinations", renderCard("Combinations", "The most accurate first.", table)),
  ];
  return { title: `Sweep of ${sweep}`, content, update };
}

const renderCombination = (row) => [
  el("div.toolbar", el("h2", `${describeCombination(row)} on ${row.target}`), renderBadge(getDisplayStatus(row))),
  el("p.hint", "To keep this combination, merge these lines into the model's entry and remove its sweep."),
  renderConfigLines(row.sweep_config),
  renderDefinitions([
    [getMetricLabel(row), formatFixed(row.quantized_score, 2)],
    ["SQNR", row.sqnr_db != null && `${formatDecibels(row.sqnr_db)} on ${formatCount(row.samples, "sample")}`],
    ["Message", row.message],
    ["Details", el("a.link", { href: getRowLink(row) }, "Layers and files")],
  ]),
];

function renderParetoChart(rows, front, cost, figure, title) {
  const makeTrace = (name, points, style) => ({
    name,
    x: points.map((row) => row[cost]),
    y: points.map((row) => row[figure]),
    rows: points,
    mode: "markers",
    hoverinfo: "text",
    hovertext: points.map((row) =>
      formatHoverText(
        describeCombination(row),
        `${row.target}: ${getDisplayStatus(row)}`,
        `${title} ${formatFixed(row[figure], 2)}, ${formatCost(row[cost], cost)}`,
      ),
    ),
    ...style,
  });
  const frontStyle = {
    mode: "lines+markers",
    hoverinfo: "skip",
    line: { color: getColor("pass"), dash: "dot", width: 1.5 },
    marker: { symbol: "circle-open", size: 18, line: { width: 2 } },
  };
  const { true: passed = [], false: failed = [] } = Object.groupBy(rows, (row) => row.status === "pass");
  const traces = [
    makeTrace("Pareto front", front, frontStyle),
    makeTrace("passed", passed, { marker: { color: getColor("accent"), size: 9 } }),
    makeTrace("failed", failed, { marker: { color: getColor("fail"), size: 9, symbol: "x" } }),
  ];
  const unit = cost.endsWith("_bytes") ? "B" : "";
  const costs = rows.map((row) => row[cost]);
  // Include ±2 %, so that a difference of a few bytes does not span the axis.
  const autorangeoptions = { include: [0.98 * Math.min(...costs), 1.02 * Math.max(...costs)] };
  const xaxis = { title: COST_TITLES[cost], tickformat: ".4~s", ticksuffix: unit, showgrid: true, autorangeoptions };
  function onSelect({ curveNumber, pointNumber }) {
    const { model, target } = traces[curveNumber].rows[pointNumber];
    replaceParameters({ model, target });
  }
  const label = `${title} against ${COST_TITLES[cost]}; the table of combinations has the same values`;
  return renderChart(label, traces, { xaxis, yaxis: { title: escapeMarkup(title) } }, { height: 320, onSelect });
}
