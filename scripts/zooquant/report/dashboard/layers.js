// A row's layers: their chart, their tables, and the panel of the layer that the address selects.

function makeLayerColumns(row) {
  const renderLink = (_, layer) => renderNameLink(getLayerName(layer), getRowLink(row, layer.tensor));
  return [
    makeNumberColumn("#", "position", String),
    { title: "Layer", text: true, value: getLayerName, render: renderLink },
    makeTextColumn("Operator", "operator"),
  ];
}

const renderLayerTable = (row, columns, layers, maxRows) =>
  renderTable([...makeLayerColumns(row), ...columns], layers, {
    maxRows,
    getLink: (layer) => getRowLink(row, layer.tensor),
  });

/** Links to a tensor's layer, if the row has one of that name. */
function renderLayerLink(row, tensor) {
  const layer = row.layers.find((candidate) => candidate.tensor === tensor);
  return layer ? renderNameLink(getLayerName(layer), getRowLink(row, tensor)) : renderName(tensor);
}

/** Returns the cards, and `select`, which shows a tensor's layer, or by default the one that most needs attention. */
function renderLayerSection(row) {
  const { layers } = row;
  const hasBlame = layers.some((layer) => layer.blame != null);
  const getErrorScore = (layer) => (hasBlame ? (layer.blame ?? -1) : -(layer.local_sqnr_db ?? layer.sqnr_db ?? 1000));
  const worst = layers.toSorted((first, second) => getErrorScore(second) - getErrorScore(first));
  const renderShare = skipNull((share) => [formatPercent(share), renderBar(share, "fail")]);
  const columns = [
    makeNumberColumn("Share", "blame", renderShare, "Of the output's error"),
    makeNumberColumn("Alone dB", "local_sqnr_db", formatFixed, "SQNR from this layer's own error"),
    makeNumberColumn("SQNR dB", "sqnr_db", formatFixed, "With all earlier error"),
  ];
  const table = renderLayerTable(row, columns, worst, 12);
  const chart = renderLayerChart(layers, row.first_moved_layer, (layer) => replaceParameters({ layer: layer.tensor }));
  const panel = el("section.card.sticky", { id: "layer", tabindex: 0, "aria-label": "Selected layer" });
  const findLayer = (tensor) => layers.find((layer) => layer.tensor === tensor);
  const defaultLayer = (row.change === "regressed" && findLayer(row.first_moved_layer)) || worst[0];
  let selectedIndex = -1;

  function select(tensor) {
    const index = layers.indexOf(findLayer(tensor) ?? defaultLayer);
    const hadFocus = panel.contains(document.activeElement);
    if (index !== selectedIndex) replaceContent(panel, renderLayerPanel(row, index));
    selectedIndex = index;
    chart.select(index);
    table.select(layers[index]);
    if (hadFocus) panel.focus({ preventScroll: true });
    if (tensor) panel.scrollIntoView({ block: "nearest" });
  }

  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const next = layers[layers.indexOf(findLayer(getParameters().layer) ?? defaultLayer) + step];
    if (next) replaceParameters({ layer: next.tensor });
  }

  const localSamples = layers.find((layer) => layer.local_samples)?.local_samples;
  const hint = joinPresent(
    [
      "Higher is better; 6 dB is one bit.",
      layers[0].samples && `SQNR on ${formatCount(layers[0].samples, "sample")}`.concat(localSamples ? ";" : "."),
      localSamples && `each layer alone, and its share, on ${localSamples}.`,
      "Drag to zoom, and click a layer to select it.",
    ],
    " ",
  );
  const content = [
    renderCard("Error along the layers", hint, chart),
    el("div.pair", { id: "layers", onkeydown }, renderCard("Worst layers", null, table), panel),
  ];
  return { content, select };
}

function renderLayerPanel(row, index) {
  const layer = row.layers[index];
  const range = getQuantizedRange(layer);
  const renderStep = (step, text) =>
    row.layers[index + step] && el("a.link", { href: getRowLink(row, row.layers[index + step].tensor) }, text);
  const renderNeighbours = (neighbours) =>
    neighbours.length > 0 &&
    neighbours.map((other) =>
      el(
        "span.chip",
        renderLayerLink(row, other.tensor),
        el("span.muted", joinPresent([other.operator, formatDecibels(other.sqnr_db)])),
      ),
    );
  const describeSqnr = (sqnr, samples) =>
    sqnr != null && joinPresent([formatDecibels(sqnr), samples && `on ${formatCount(samples, "sample")}`], " ");
  const suggestions = row.suggestions?.filter(({ tensors }) => tensors?.includes(layer.tensor)) ?? [];
  const storage = [
    `${layer.dtype} [${layer.shape.join(", ")}]`,
    range && `range ${formatShort(range[0])} to ${formatShort(range[1])}`,
    range && `scale ${formatShort(layer.scale)}, zero point ${formatFixed(layer.zero_point, 0)}`,
    layer.clipped_share != null && `${formatShort(100 * layer.clipped_share)} % clipped`,
  ];
  return [
    el(
      "div.toolbar",
      el("h2", renderName(getLayerName(layer))),
      el("span.steps", { title: "Or use the arrow keys" }, renderStep(-1, "← Previous"), renderStep(1, "Next →")),
    ),
    el("p.hint", joinPresent([layer.operator + (layer.in_float ? " in float" : ""), ...storage])),
    layer.histogram ? renderHistogram(layer) : el("p.muted", "This tensor has no histogram."),
    renderDefinitions([
      ["Tensor", el("code", layer.tensor)],
      ["SQNR", describeSqnr(layer.sqnr_db, layer.samples)],
      ["Alone", describeSqnr(layer.local_sqnr_db, layer.local_samples)],
      ["Reads", renderNeighbours(row.layers.filter((other) => layer.inputs?.includes(other.tensor)))],
      ["Read by", renderNeighbours(row.layers.filter((other) => other.inputs?.includes(layer.tensor)))],
      ["If widened", layer.widening_gain_db != null && `${formatSigned(layer.widening_gain_db)} dB at the output`],
      ...suggestions.map((each) => ["Advice", [describeSuggestion(each), renderConfigLines(each.config)]]),
    ]),
  ];
}

const describeSuggestion = ({ gain_db: gain, cost }) => [
  renderDelta(`${formatSigned(gain)} dB`, Math.sign(gain ?? 0)),
  " at the output, as measured",
  cost && `. Cost: ${cost}`,
];

function renderSuggestions(row) {
  const renderSuggestion = (suggestion) =>
    el(
      "div.stack.tight",
      el("p", describeSuggestion(suggestion)),
      renderConfigLines(suggestion.config),
      el(
        "p",
        suggestion.tensors?.slice(0, MAX_CHIP_COUNT).map((tensor) => el("span.chip", renderLayerLink(row, tensor))),
      ),
    );
  return (
    row.suggestions?.length > 0 &&
    renderCard(
      "What to change",
      "Paste the lines into the model's entry in config.yaml.",
      el("div.pair.suggestions", row.suggestions.map(renderSuggestion)),
    )
  );
}

function renderFloatFallbacks(row) {
  const inFloat = row.layers.filter((layer) => layer.in_float);
  const workColumn = makeNumberColumn("Work", "macs", (macs) => macs > 0 && formatWithPrefix(macs, "MAC"));
  return inFloat.length
    ? renderCard(
        "Float fallbacks",
        `${inFloat.length} of ${row.layers.length} tensors are computed in float.`,
        renderLayerTable(row, [workColumn], inFloat, 9),
      )
    : renderCard("Float fallbacks", "None: every layer runs in integers.");
}

function renderLargestLayers(row) {
  const weighted = row.layers
    .filter((layer) => layer.weight_bytes > 0)
    .sort((first, second) => second.weight_bytes - first.weight_bytes);
  const makeSizeColumn = (title, field, unit, hint) =>
    makeNumberColumn(title, field, (value) => formatWithPrefix(value, unit), hint);
  const columns = [
    makeSizeColumn("Weights", "weight_bytes", "B"),
    makeSizeColumn("Work", "macs", "MAC"),
    makeSizeColumn("Memory", "live_bytes", "B", "The activations that are held while it runs"),
  ];
  return weighted.length > 0 && renderCard("Largest layers", null, renderLayerTable(row, columns, weighted, 5));
}
