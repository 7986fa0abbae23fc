// The view of one model on one target.

async function renderRowView(summary) {
  const row = await loadDetails(summary);
  const layerSection = row.layers.length > 0 && renderLayerSection(row);
  const renderLayer = (tensor) => renderLayerLink(row, tensor);
  const hasTrend = listSqnrPoints(row).length > 0 && DATA.runs.length > 1;
  const notes = joinPresent([row.kept && "not run this time, so this is its last result", row.notes], "; ");
  const content = [
    renderHeading([renderModelName(row), renderBadge(getDisplayStatus(row))], null, renderTargetTabs(row)),
    (row.status !== "pass" || hasChanged(row)) &&
      el(`section.problem.${getDisplayStatus(row)}`, renderExplanation(row, renderLayer)),
    row.acceptance && el("section.problem.accepted", renderAcceptance(row, renderLayer)),
    renderTiles(row),
    notes ? el("p.hint", `Notes: ${notes}.`) : null,
    renderCases(row),
    row.status !== "pass" ? renderSuggestions(row) : renderDeployment(row),
    layerSection && layerSection.content,
    row.status !== "pass" ? renderDeployment(row) : renderSuggestions(row),
    renderStepChart(row),
    hasTrend &&
      el(
        "div.pair",
        renderCard("SQNR over runs", null, renderTrendChart(row, "sqnr", "SQNR, dB")),
        row.metric && renderCard("Score over runs", null, renderTrendChart(row, "score", getMetricLabel(row))),
      ),
    el(
      "div.pair",
      el("div.stack", renderWorstSamples(row), renderProvenance(row)),
      el("div.stack", layerSection && [renderFloatFallbacks(row), renderLargestLayers(row)], renderJobs(row)),
    ),
  ];
  const update = ({ layer }) => layerSection && layerSection.select(layer);
  return { title: `${row.model} on ${row.target}`, content, update };
}

/** Without a `target`, the comparison of all targets is the current tab. */
function renderTargetTabs({ model, target, sweep }) {
  const rows = DATA.rows.filter((row) => row.model === model);
  const renderTab = (kind, href, isCurrent, content) =>
    el(`a.tab${kind}`, { href, "aria-current": isCurrent ? "page" : null }, content);
  return el(
    "nav.tabs",
    { "aria-label": "Targets" },
    rows.map((row) =>
      renderTab(`.dot.${getDisplayStatus(row)}`, getRowLink(row), row.target === target, renderName(row.target)),
    ),
    rows.length > 1 && renderTab("", buildLink({ model }), !target, "Compare targets"),
    sweep && renderTab("", buildLink({ sweep, model, target }), false, "Sweep"),
  );
}

function renderTiles(row) {
  const samples = formatCount(row.samples, "sample");
  const appendText = (text, suffix) => text && `${text}${suffix}`;
  return el(
    "section.tiles",
    renderTile("SQNR", formatDecibels(row.sqnr_db), `on ${samples}`),
    renderTile("Cosine", formatFixed(row.cosine, 4), row.worst_output && ["of output ", renderName(row.worst_output)]),
    renderTile(
      getMetricLabel(row),
      formatFixed(row.quantized_score, 2),
      row.labels === "float" ? "float's predictions as labels" : `float ${formatFixed(row.float_score, 2)}`,
    ),
    renderTile("Same class as float", appendText(formatFixed(row.top1_agreement), " %"), `of ${samples}`),
    renderTile(
      "In integers",
      formatPercent(row.integer_mac_share),
      row.macs ? `of ${formatWithPrefix(row.macs, "MAC")}` : null,
    ),
    renderTile(
      "Weights",
      formatWithPrefix(row.weight_bytes, "B"),
      appendText(formatWithPrefix(row.float_weight_bytes, "B"), " in float"),
    ),
    renderTile("Activations", formatWithPrefix(row.peak_activation_bytes, "B"), "at their peak"),
  );
}

/** The cases of an NNAPI spec, those that did not pass first. */
function renderCases(row) {
  const cases = row.cases.filter((each) => each.case != null);
  const { true: passed = [], false: failed = [] } = Object.groupBy(cases, (each) => each.status === "pass");
  const makeListColumn = (title, field) => ({
    ...makeTextColumn(title, field, renderWrapped),
    value: (each) => each[field]?.join(", ") || null,
  });
  const columns = [
    makeTextColumn("Case", "case", renderName),
    makeTextColumn("Status", "status", renderBadge),
    makeListColumn("Operators", "operators"),
    makeListColumn("In float", "float_operators"),
    makeNumberColumn("Values", "elements", skipNull(String), "The number of output values that were compared"),
    makeNumberColumn(
      "Tolerance used",
      "tolerance_share",
      formatPercent,
      "The largest error, as a share of its tolerance",
    ),
    makeTextColumn("Message", "message", renderWrapped),
  ];
  const hint = `${passed.length} of ${formatCount(cases.length, "case")} passed.`;
  return (
    cases.length > 0 &&
    withId("cases", renderCard("Cases", hint, renderTable(columns, [...failed, ...passed], { maxRows: 25 })))
  );
}

/** Whether the error of a streaming model grows along a sequence. */
function renderStepChart({ step_sqnr_db: values, step_stride: stride = 1 }) {
  if (!values?.length) return null;
  const trace = {
    x: values.map((_, index) => index * stride),
    y: values.map(omitExact),
    mode: values.length > 60 ? "lines" : "lines+markers",
    line: { color: getColor("accent") },
    hovertemplate: "step %{x}: %{y:.1f} dB<extra></extra>",
  };
  const layout = {
    xaxis: { title: "step", dtick: values.length < 12 ? stride : null },
    yaxis: { title: "SQNR, dB" },
    showlegend: false,
  };
  const pooling = stride > 1 ? ` Each point covers ${stride} steps.` : "";
  return renderCard(
    "Error along the steps",
    `A falling curve means that error accumulates in the state.${pooling}`,
    renderChart("SQNR at each step of the sequences", [trace], layout, { height: 200 }),
  );
}

function renderWorstSamples({ worst_samples: samples }) {
  const renderClasses = (_, { float_class: expected, quantized_class: actual }) =>
    expected === actual ? `${actual}` : el("b.worse", `${expected} → ${actual}`);
  const columns = [
    makeTextColumn("Image", "image", (src, { sample }) => el("img.thumbnail", { src, alt: `Input from ${sample}` })),
    makeTextColumn("Sample", "sample", renderName),
    makeNumberColumn("SQNR dB", "sqnr_db"),
    {
      title: "Class",
      hint: "As float chose it, and the quantized model if it differs",
      value: (sample) => sample.float_class,
      render: skipNull(renderClasses),
    },
  ];
  return samples?.length > 0 && withId("samples", renderCard("Worst samples", null, renderTable(columns, samples)));
}

const formatSetting = (value) => (typeof value === "string" ? value : JSON.stringify(value).replaceAll('"', ""));

function renderProvenance(row) {
  const renderPairs = (json) =>
    renderChips(Object.entries(JSON.parse(json ?? "{}")).map(([key, value]) => `${key} ${formatSetting(value)}`));
  const isComparable = row.baseline_run !== DATA.run.run && DATA.runs.some(({ run }) => run === row.baseline_run);
  const compareLink = el("a.link", { href: getCompareLink(row.baseline_run, DATA.run.run, row) }, "Compare the runs");
  return renderCard(
    "What this came from",
    null,
    renderDefinitions([
      [
        "Baseline",
        row.baseline_run ? [describeRun(row.baseline_run), " ", isComparable && compareLink] : row.named_baseline,
      ],
      ["Changed since", row.cause],
      ["Format", row.format],
      ...["model", "calibration", "evaluation"].map((part) => [
        `Hash of ${part}`,
        row[`${part}_hash`] && el("code", row[`${part}_hash`]),
      ]),
      ["Settings", renderPairs(row.settings) || "the defaults"],
      ["Tools", renderPairs(row.tools)],
    ]),
  );
}

function renderJobs({ jobs, float_ms: floatMs, simulate_ms: simulateMs }) {
  const speed =
    floatMs != null &&
    `A sample takes ${formatShort(floatMs)} ms in float and ${formatShort(simulateMs)} ms in the simulator.`;
  const columns = [
    { ...makeTextColumn("Job", "job", renderName), value: (job) => job.job || job.step },
    makeNumberColumn("Seconds", "seconds"),
    makeNumberColumn("Peak MB", "peak_mb", (value) => formatFixed(value, 0)),
  ];
  return jobs.length > 0 && renderCard("Jobs", speed, renderTable(columns, jobs, { maxRows: 12 }));
}
