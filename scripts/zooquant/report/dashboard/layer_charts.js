// Charts of layers. SQNR values above EXACT_DB are omitted, since they would flatten the curve.

const omitExact = (sqnr) => (sqnr > EXACT_DB ? null : sqnr);
const makeLayerAxis = (count) => ({
  title: "layer, in order of computation",
  range: [-0.7, count - 0.3],
  dtick: count < 12 ? 1 : null,
});
const makeVerticalLine = (x, line) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });

/** The element's `select` marks a layer. */
function renderLayerChart(layers, firstChangedTensor, onSelect) {
  const getValues = (column) => layers.map((layer) => omitExact(layer[column]));
  const hovertext = layers.map((layer) =>
    formatHoverText(
      getLayerName(layer),
      `${layer.operator}, ${layer.dtype}`,
      ...Object.entries({ sqnr_db: "SQNR", baseline_sqnr_db: "baseline", local_sqnr_db: "alone" }).map(
        ([column, title]) => layer[column] != null && `${title} ${formatDecibels(layer[column])}`,
      ),
      layer.blame != null && `${formatPercent(layer.blame)} of the output's error`,
    ),
  );
  const differsFromBaseline = layers.some(
    (layer) => layer.baseline_sqnr_db != null && Math.abs(layer.baseline_sqnr_db - layer.sqnr_db) > 0.01,
  );
  const hasBlame = layers.some((layer) => layer.blame != null);
  const traces = [
    {
      name: "with all earlier error",
      y: getValues("sqnr_db"),
      mode: "lines+markers",
      line: { color: getColor("accent") },
      marker: { size: layers.length > 150 ? 3 : 5 },
      hoverinfo: "text",
      hovertext,
      zorder: 1,
    },
    differsFromBaseline && {
      name: "baseline",
      y: getValues("baseline_sqnr_db"),
      mode: "lines",
      line: { color: getColor("muted"), dash: "dot", width: 1.5 },
    },
    {
      name: "this layer alone",
      y: getValues("local_sqnr_db"),
      mode: "markers",
      marker: { color: getColor("pass"), size: 5, opacity: 0.8 },
    },
    {
      name: "ran in float",
      y: getValues("sqnr_db").map((value, index) => (layers[index].in_float ? value : null)),
      mode: "markers",
      marker: { color: getColor("error"), size: 9, symbol: "diamond" },
    },
    {
      name: "share of the output's error",
      type: "bar",
      yaxis: "y2",
      y: layers.map((layer) => layer.blame),
      marker: { color: getColor("fail"), line: { width: 0 } },
    },
  ].filter((trace) => trace && trace.y.some((value) => value != null));
  const firstChangedIndex = layers.findIndex((layer) => layer.tensor === firstChangedTensor);
  const firstChangedLine = makeVerticalLine(firstChangedIndex, { color: getColor("fail"), width: 1, dash: "dash" });
  const layout = {
    hovermode: "x",
    xaxis: { ...makeLayerAxis(layers.length), anchor: hasBlame ? "y2" : "y" },
    yaxis: { title: "SQNR, dB", domain: [hasBlame ? 0.3 : 0, 1] },
    ...(hasBlame && { yaxis2: { title: "share", domain: [0, 0.22], tickformat: ".0%", nticks: 3 } }),
    shapes: [
      { ...makeVerticalLine(0, { color: getColor("accent"), width: 10 }), opacity: 0.15, layer: "below" },
      ...(firstChangedIndex < 0 ? [] : [{ ...firstChangedLine, name: "first to move", showlegend: true }]),
    ],
  };
  const x = layers.map((_, index) => index);
  const chart = renderChart(
    "SQNR of each layer; the table of layers has the same values",
    traces.map((trace) => ({ x, hoverinfo: "skip", ...trace })),
    layout,
    { height: 340, onSelect: (point) => onSelect(layers[point.x]) },
  );
  const select = (index) => updateLayout(chart, { "shapes[0].x0": index, "shapes[0].x1": index });
  return Object.assign(chart, { select });
}

/** Merges the tensor orders of several graphs: a tensor that only a later one has follows its predecessor there. */
function mergeTensorOrders(series) {
  const order = [];
  for (const { layers } of series) {
    let index = -1;
    for (const { tensor } of layers) {
      const knownIndex = order.indexOf(tensor);
      if (knownIndex < 0) order.splice(++index, 0, tensor);
      else index = knownIndex;
    }
  }
  return order;
}

/** Draws the SQNR of several {name, layers, color} on one axis, matching layers by their tensors' names. */
function renderLayerOverlay(series, onSelect) {
  const indices = new Map(mergeTensorOrders(series).map((tensor, index) => [tensor, index]));
  const traces = series.map(({ name, layers, color }, seriesIndex) => {
    const ordered = layers.toSorted((first, second) => indices.get(first.tensor) - indices.get(second.tensor));
    return {
      name: truncateLabel(name, 44),
      x: ordered.map((layer) => indices.get(layer.tensor)),
      y: ordered.map((layer) => omitExact(layer.sqnr_db)),
      customdata: ordered.map((layer) => layer.tensor),
      mode: "lines+markers",
      line: { color, width: 2 },
      marker: { size: indices.size > 150 ? 3 : 7, symbol: seriesIndex % 8 },
      hoverinfo: "text",
      hovertext: ordered.map((layer) => formatHoverText(getLayerName(layer), name, formatDecibels(layer.sqnr_db))),
    };
  });
  return renderChart(
    `SQNR of each layer for ${series.map(({ name }) => name).join(" and ")}`,
    traces,
    { xaxis: makeLayerAxis(indices.size), yaxis: { title: "SQNR, dB" } },
    { height: 340, onSelect: onSelect && ((point) => onSelect(point.curveNumber, point.customdata)) },
  );
}

/** Returns the real-valued [min, max] that a layer's integer type represents. */
function getQuantizedRange({ dtype, scale, zero_point: zeroPoint }) {
  const [, unsigned, bits] = /^(u?)int(\d+)$/.exec(dtype) ?? [];
  if (!bits || scale == null) return null;
  const low = unsigned ? 0 : -(2 ** (bits - 1));
  return [low, low + 2 ** bits - 1].map((level) => (level - zeroPoint) * scale);
}

function renderHistogram(layer) {
  const range = getQuantizedRange(layer);
  const width = (layer.histogram_high - layer.histogram_low) / layer.histogram.length || 1;
  const x = layer.histogram.map((_, bin) => layer.histogram_low + (bin + 0.5) * width);
  const isClipped = (value) => range && (value < range[0] || value > range[1]);
  const bars = {
    type: "bar",
    x,
    y: layer.histogram,
    width: 0.9 * width,
    showlegend: false,
    hovertemplate: "%{y} values near %{x:.3g}<extra></extra>",
    marker: { color: x.map((value) => getColor(isClipped(value) ? "fail" : "accent")), line: { width: 0 } },
  };
  const band = range && {
    ...makeVerticalLine(range[0], { width: 0 }),
    type: "rect",
    x1: range[1],
    layer: "below",
    fillcolor: getColor("accent"),
    opacity: 0.15,
    name: "chosen range",
    showlegend: true,
  };
  const yaxis = { title: "count", type: "log", dtick: 1, autorangeoptions: { include: 1 } };
  const layout = { xaxis: { title: "float value" }, yaxis, shapes: band ? [band] : [] };
  return renderChart("Histogram of the float values, with the chosen range", [bars], layout, { height: 210 });
}
