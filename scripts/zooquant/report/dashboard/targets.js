// The view that compares the targets of one model.

async function renderTargetsView(summaries) {
  const rows = await Promise.all(summaries.map(loadDetails));
  const [{ model, sweep }] = rows;
  const columns = [
    makeTextColumn("Target", "target", (target, row) => renderNameLink(target, getRowLink(row))),
    ...[STATUS_COLUMN, SQNR_COLUMN, METRIC_COLUMN, SCORE_COLUMN, INTEGER_COLUMN],
    ...DATA.cost_columns.map(makeCostColumn),
    makeTextColumn("Verified in", "verified"),
  ];
  const content = [
    renderHeading(renderModelName(rows[0]), null, renderTargetTabs({ model, sweep })),
    renderCard("Targets", null, renderTable(columns, rows, { getLink: getRowLink })),
    renderTargetLayers(rows.filter((row) => row.layers.length)),
  ];
  return { title: `${model} on all targets`, content };
}

function renderTargetLayers(rows) {
  if (!rows.length) return null;
  const series = rows.map(({ target, layers }, index) => ({ name: target, layers, color: getSeriesColor(index) }));
  const layerMaps = rows.map((row) => new Map(row.layers.map((layer) => [layer.tensor, layer])));
  const items = mergeTensorOrders(series).map((tensor, position) => {
    const layers = layerMaps.map((map) => map.get(tensor));
    const values = layers.map((layer) => omitExact(layer?.sqnr_db)).filter((value) => value != null);
    const spread = values.length > 1 ? Math.max(...values) - Math.min(...values) : null;
    return { ...layers.find(Boolean), position, layers, spread };
  });
  const makeTargetColumn = (row, index) => ({
    title: row.target,
    hint: "SQNR, dB",
    value: (item) => item.layers[index]?.sqnr_db,
    render: skipNull((sqnr, { tensor }) => el("a.link", { href: getRowLink(row, tensor) }, formatFixed(sqnr))),
  });
  const columns = [
    makeNumberColumn("#", "position", String),
    { title: "Layer", text: true, value: getLayerName, render: renderName },
    makeTextColumn("Operator", "operator"),
    ...rows.map(makeTargetColumn),
    makeNumberColumn("Spread dB", "spread", formatFixed, "Between the best and the worst target"),
  ];
  const samples = formatCount(rows[0].layers[0].samples, "sample");
  const hint = `SQNR with all earlier error${samples ? `, on ${samples}` : ""}. A target has no point for a tensor that it fuses.`;
  const chart = renderLayerOverlay(series, (index, tensor) => (location.hash = getRowLink(rows[index], tensor)));
  return withId(
    "layers",
    renderCard("Error along the layers", hint, chart, renderTable(columns, items, { maxRows: 15 })),
  );
}
