// The view that compares two runs.

const VERDICTS = ["worse", "better", "changed", "added", "removed"];
const MIN_LAYER_CHANGE_DB = 0.5;

async function renderCompareView(parameters) {
  const names = [parameters.before, parameters.after ?? DATA.runs.at(-1)?.run ?? ""];
  const runIndices = names.map(findRunIndex);
  if (runIndices.includes(-1)) {
    return renderMissingView(`No run has the id, label, date or commit “${names[runIndices.indexOf(-1)]}”.`);
  }
  const runs = runIndices.map((index) => DATA.runs[index]);
  const rows = [...DATA.rows, ...DATA.former_rows];
  const differences = (await Promise.all(rows.map((row) => compareRow(row, runIndices))))
    .filter(Boolean)
    .sort((first, second) => VERDICTS.indexOf(first.verdict) - VERDICTS.indexOf(second.verdict));
  const isPresent = (row) => runIndices.some((index) => findTrendPoint(row, index)?.length > 1);
  const counts = [...Map.groupBy(differences, (each) => each.verdict)].map(([key, each]) => `${each.length} ${key}`);
  const title = [...counts, `${rows.filter(isPresent).length - differences.length} unchanged`].join(", ");
  const getLink = (difference) => difference.figures && getCompareLink(runs[0].run, runs[1].run, difference);
  const table = renderTable(makeDifferenceColumns(getLink), differences, { maxRows: 12, getLink });
  const panel = el("div.stack", { id: "difference" });

  async function update({ model, target }) {
    const comparable = differences.filter(getLink);
    const selected = comparable.find((each) => each.model === model && each.target === target);
    const difference = selected ?? comparable[0];
    const hash = location.hash;
    const content = difference && (await renderDifference(difference, runs));
    if (hash !== location.hash) return;
    table.select(difference);
    replaceContent(panel, content);
    if (selected) panel.scrollIntoView({ block: "nearest" });
  }

  const options = DATA.runs.map((run, index) => [run.run, `${index + 1} · ${formatRunLabel(run)}`]).reverse();
  const renderRunChoice = (label, index) => renderParameterChoice(label, runs[index].run, options);
  const command = el("code", `zooquant diff ${runs[0].run} ${runs[1].run}`);
  const content = [
    renderHeading(title, command, el("div.toolbar", ["Before", "After"].map(renderRunChoice))),
    withId(
      "differences",
      differences.length
        ? renderCard("Rows that differ", "A change is coloured if its 95 % interval excludes zero.", table)
        : renderCard("Rows that differ", "None: both runs have the same results, inputs and settings."),
    ),
    panel,
  ];
  return { title: "Compare runs", content, update };
}

const renderFigureDelta = ({ size, direction }) => renderDelta(formatSigned(size, 2), direction);
const formatMargin = ({ size, margin }) => (margin == null ? null : formatInterval(size - margin, size + margin, 2));

function renderCostDelta([before, after]) {
  const text = before ? `${formatSigned((100 * (after - before)) / before)} %` : formatSigned(after, 0);
  return renderDelta(text, Math.abs(after - before) < 0.005 * before ? 0 : Math.sign(before - after));
}

function makeDifferenceColumns(getLink) {
  const makeFigureColumn = (title, name) => {
    const findFigure = (difference) => difference.figures?.find(({ figure }) => figure === name);
    const renderChange = (change) => [
      renderFigureDelta(change),
      change.margin != null && el("span.muted", ` ± ${formatFixed(change.margin, 2)}`),
    ];
    return {
      title,
      value: (each) => findFigure(each)?.size,
      render: skipNull((_, each) => renderChange(findFigure(each))),
    };
  };
  const makeCostChangeColumn = (name) => {
    const findValues = (difference) => difference.costs?.find(({ column }) => column === name)?.values;
    return {
      ...makeCostColumn(name),
      value: (each) => findValues(each)?.reduce((before, after) => after / before),
      render: skipNull((_, each) => renderCostDelta(findValues(each))),
    };
  };
  return [
    {
      ...MODEL_COLUMN,
      render: (_, each) => (getLink(each) ? renderModelLink(each, getLink(each)) : renderModelName(each)),
    },
    TARGET_COLUMN,
    makeTextColumn("Verdict", "verdict", renderBadge),
    makeFigureColumn("Δ score", "score"),
    makeFigureColumn("Δ SQNR dB", "sqnr_db"),
    ...DATA.cost_columns.map(makeCostChangeColumn),
    {
      ...makeTextColumn("What changed", "inputs", renderWrapped),
      value: (each) => each.inputs?.map(([name]) => name).join(", ") || null,
    },
  ];
}

async function renderDifference(difference, runs) {
  const { row, outcomes, figures, costs, inputs } = difference;
  const lines = [
    ...(outcomes[0] === outcomes[1] ? [] : [["Limits", ...outcomes.map((outcome) => OUTCOMES[outcome])]]),
    ...figures.map((each) => [
      each.title,
      ...each.values.map((value) => formatFixed(value, 2)),
      renderFigureDelta(each),
      formatMargin(each),
    ]),
    ...costs.map(({ column, values }) => [
      column === "npu_cycles" ? "NPU cycles, by Vela's estimate" : COST_TITLES[column],
      ...values.map((value) => value.toLocaleString("en")),
      renderCostDelta(values),
    ]),
  ];
  const heading = [
    row.status ? renderModelLink(row) : renderModelName(row),
    el("span.muted", " on "),
    renderName(row.target),
  ];
  return [
    el(
      "div.pair",
      renderCard(
        heading,
        !lines.length && "Its figures are unchanged.",
        lines.length > 0 &&
          renderFixedTable("figures", ["Figure", "Before", "After", "Change", "95 % interval"], lines),
      ),
      renderCard(
        "Settings and inputs that differ",
        !inputs.length && "Nothing that is recorded.",
        inputs.length > 0 && renderFixedTable("settings", ["Setting or input", "Before", "After"], inputs),
      ),
    ),
    await renderLayerDifference(difference, runs),
  ];
}

async function renderLayerDifference({ row, sources, isDetailed }, runs) {
  if (!isDetailed) {
    const hint = "To stay small, this page has no layers or intervals for so old a result. zooquant diff has them.";
    return renderCard("Layers of both runs", hint);
  }
  const [history, details] = await Promise.all([loadLayerHistory(row, sources), row.status && loadDetails(row)]);
  if (!history.some((layers) => layers.length)) return null;
  const modules = new Map(details?.layers.map(({ tensor, module }) => [tensor, module]));
  const series = history.map((layers, index) => ({
    name: describeRun(runs[index].run),
    layers: layers.map((layer) => ({ ...layer, module: modules.get(layer.tensor) })),
    color: getColor(index ? "accent" : "muted"),
  }));
  const previous = new Map(history[0].map((layer) => [layer.tensor, layer.sqnr_db]));
  const firstChanged = history[1].find(({ tensor, sqnr_db: sqnr }) => {
    const [before, after] = [previous.get(tensor) ?? NaN, sqnr ?? NaN].map((value) => Math.min(value, EXACT_DB));
    return Math.abs(after - before) >= MIN_LAYER_CHANGE_DB;
  });
  const hint = firstChanged && [
    "The first layer to move is ",
    details ? renderLayerLink(details, firstChanged.tensor) : renderName(firstChanged.tensor),
    `: ${formatFixed(previous.get(firstChanged.tensor))} → ${formatDecibels(firstChanged.sqnr_db)}.`,
  ];
  return renderCard("Layers of both runs", hint, renderLayerOverlay(series));
}
