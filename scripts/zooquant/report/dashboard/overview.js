// The overview: failures and regressions, the results table, and trends.

const DISPLAY_STATUSES = {
  regressed: "regressed",
  error: "did not run",
  fail: "missed a limit",
  unchecked: "without a readable baseline",
  pass: "passed",
};
const MAX_CARD_COUNT = 6;
const MAX_CHIP_COUNT = 8;
const getSeverityRank = (row) => Object.keys(DISPLAY_STATUSES).indexOf(getDisplayStatus(row));

const MODEL_COLUMN = { ...makeTextColumn("Model", "model"), render: (_, row) => renderModelLink(row) };
const TARGET_COLUMN = makeTextColumn("Target", "target", renderName);
const STATUS_COLUMN = {
  title: "Status",
  text: true,
  value: getSeverityRank,
  render: (_, row) => [
    renderBadge(getDisplayStatus(row)),
    ["new", "improved"].includes(row.change) && renderBadge(row.change),
    row.kept && renderBadge("kept"),
  ],
};
const SQNR_COLUMN = makeNumberColumn(
  "SQNR dB",
  "sqnr_db",
  skipNull((value) => [formatFixed(value), renderBar(value / 50, "accent")]),
  "Of the worst output, against float",
);
const METRIC_COLUMN = {
  title: "Metric",
  text: true,
  hint: "“vs float”: there are no labels, so the float run's predictions serve",
  value: getMetricLabel,
};
const SCORE_COLUMN = makeNumberColumn("Quantized", "quantized_score", (value) => formatFixed(value, 2));
const INTEGER_COLUMN = makeNumberColumn(
  "Integer",
  "integer_mac_share",
  formatPercent,
  "Share of multiply-accumulates done in integers",
);

function renderOverview() {
  const rows = DATA.rows.toSorted((first, second) => getSeverityRank(first) - getSeverityRank(second));
  const failed = rows.filter((row) => row.status !== "pass");
  const accepted = rows.filter((row) => row.acceptance && row.acceptance.run === DATA.run.run);
  const results = renderResultsTable(rows);
  const content = [
    renderHeadline(rows, failed),
    renderRowCards("attention", failed, getDisplayStatus, renderExplanation),
    failed.some((row) => row.change === "regressed") &&
      el("p.hint", "If a regression is intended, ", el("code", "zooquant accept"), " makes it the baseline."),
    renderRowCards("accepted", accepted, () => "accepted", renderAcceptance),
    renderNotices(rows),
    results,
    renderTrends(rows),
  ];
  return { content, update: results.update };
}

function renderHeadline(rows, failed) {
  const counts = Object.keys(DISPLAY_STATUSES)
    .map((status) => [status, rows.filter((row) => getDisplayStatus(row) === status).length])
    .filter(([, count]) => count);
  const countDistinct = (getName, noun) => formatCount(new Set(rows.map(getName)).size, noun);
  const scope = `${countDistinct((row) => row.sweep ?? row.model, "model")} on ${countDistinct((row) => row.target, "target")}`;
  const named = rows.find((row) => row.named_baseline);
  const baseline = named ? describeRun(named.named_baseline) : "each row's last accepted result";
  const total = formatCount(rows.length, "row");
  const title = failed.length
    ? `${failed.length} of ${total} did not pass`
    : `${rows.length > 1 ? "All " : ""}${total} passed`;
  const segments = counts.map(([status, count]) => el(`i.${status}`, { style: `flex:${count}` }));
  const legend = counts.map(([status, count]) =>
    el(`span.${status}`, el("b", `${count}`), ` ${DISPLAY_STATUSES[status]}`),
  );
  return el(
    "section.headline",
    el("div", el("h1", title), el("p.hint", `${scope}, against float and against ${baseline}`)),
    el("div.tally", el("div.strip", segments), el("div.key", legend)),
  );
}

function renderRowCards(id, rows, getKind, renderBody) {
  if (!rows.length) return null;
  const renderRowCard = (row) =>
    el(
      `a.problem.${getKind(row)}`,
      { href: getRowLink(row) },
      el(
        "h2",
        renderBadge(getKind(row)),
        renderModelName(row),
        el("span.muted", "on"),
        renderName(row.target),
        renderSparkline(row),
      ),
      renderBody(row),
    );
  const list = el("div.problems", rows.slice(0, MAX_CARD_COUNT).map(renderRowCard));
  function showAll(event) {
    setChildren(list, rows.map(renderRowCard)).children[MAX_CARD_COUNT].focus({ preventScroll: true });
    event.target.remove();
  }
  const button = el("button.plain", { onclick: showAll }, `Show all ${rows.length}`);
  return el("section.stack", { id }, list, rows.length > MAX_CARD_COUNT && button);
}

function renderNotices(rows) {
  const renderRowChip = (row) =>
    el(
      row.status ? "a.chip" : "span.chip",
      { href: row.status && getRowLink(row) },
      renderModelName(row),
      el("span.muted", renderName(row.target)),
    );
  const renderSweepChip = ([sweep, members]) =>
    el(
      "a.chip",
      { href: buildLink({ sweep }) },
      renderName(sweep),
      el("span.muted", formatCount(members.length, "row")),
    );
  const renderGroup = (label, members, renderChip, maxCount = MAX_CHIP_COUNT) =>
    members.length > 0 &&
    el(
      "p",
      renderBadge(label),
      members.slice(0, maxCount).map(renderChip),
      members.length > maxCount && el("span.muted", `and ${members.length - maxCount} more`),
    );
  const filterByChange = (change) => rows.filter((row) => row.change === change);
  const isFirstRun = filterByChange("new").length === rows.length;
  const sweeps = [...Map.groupBy(rows, (row) => row.sweep)].filter(([sweep]) => sweep);
  return el(
    "section.notices",
    { id: "notices" },
    renderGroup("sweeps", sweeps, renderSweepChip, Infinity),
    renderGroup("improved", filterByChange("improved"), renderRowChip),
    renderGroup("new", isFirstRun ? [] : filterByChange("new").filter((row) => !row.sweep), renderRowChip),
    renderGroup("removed", DATA.removed, renderRowChip, Infinity),
  );
}

function renderResultsTable(rows) {
  const makeDeltaColumn = (title, field, digits, getSign, hint) => ({
    title,
    hint,
    value: (row) => (+row[field]?.toFixed(digits) ? row[field] : null),
    render: skipNull((value, row) => {
      const isSignificant = ["regressed", "improved"].includes(row.change);
      return renderDelta(formatSigned(value, digits), isSignificant ? Math.sign(value) * getSign(row) : 0);
    }),
  });
  const columns = [
    MODEL_COLUMN,
    TARGET_COLUMN,
    STATUS_COLUMN,
    SQNR_COLUMN,
    makeDeltaColumn("Δ dB", "sqnr_db_change", 1, () => 1, "Change of the SQNR since the baseline"),
    makeNumberColumn("Cosine", "cosine", (value) => formatFixed(value, 4)),
    METRIC_COLUMN,
    { ...SCORE_COLUMN, title: "Float", value: (row) => (row.labels === "float" ? null : row.float_score) },
    SCORE_COLUMN,
    makeDeltaColumn("Δ score", "score_change", 2, getScoreSign, "Change of the quantized score since the baseline"),
    INTEGER_COLUMN,
    makeCostColumn("weight_bytes"),
    makeCostColumn("npu_cycles"),
    {
      ...makeTextColumn("Verified", "verified", (runtime) => el("b.better", { title: runtime }, "✓")),
      hint: "Whether a real runtime computed the same results from the exported file",
    },
    {
      title: "Trend",
      text: true,
      hint: "SQNR over the runs",
      value: (row) => (DATA.runs.length > 1 ? getSqnrDrift(row) : null),
      render: (_, row) => renderSparkline(row),
    },
  ];
  const table = renderTable(columns, rows, { getLink: getRowLink, onSort: (sort) => replaceParameters({ sort }) });
  const renderFilter = (label, parameter, values) =>
    renderSelect(
      label,
      [["", `Any ${parameter}`], ...[...new Set(values)].filter(Boolean).map((value) => [value, value])],
      (value) => replaceParameters({ [parameter]: value }),
    );
  const listStates = (row) => [getDisplayStatus(row), row.status, row.change];
  const controls = {
    filter: el("input", {
      type: "search",
      placeholder: "Filter by model, format or message",
      "aria-label": "Filter",
      oninput: (event) => replaceParameters({ filter: event.target.value }),
    }),
    status: renderFilter("Status", "status", rows.flatMap(listStates)),
    target: renderFilter("Target", "target", rows.map((row) => row.target).sort()),
  };

  function update(parameters) {
    const { filter = "", status, target, sort } = parameters;
    for (const [name, control] of Object.entries(controls)) {
      if (control.value !== (parameters[name] ?? "")) control.value = parameters[name] ?? "";
    }
    const words = filter.toLowerCase().split(/\s+/);
    const isShown = (row) => {
      const text = [row.model, row.target, row.format, row.message].join(" ").toLowerCase();
      const hasWords = words.every((word) => text.includes(word));
      return hasWords && (!target || target === row.target) && (!status || listStates(row).includes(status));
    };
    table.draw(rows.filter(isShown), sort);
  }

  const toolbar = el("div.toolbar", el("h2", "Models by target"), Object.values(controls));
  return Object.assign(el("section.card", { id: "results" }, toolbar, table), { update });
}

function renderTrends(rows) {
  if (DATA.runs.length < 2) {
    return renderCard("Trends", "They appear once history/ holds a second run with different results.");
  }
  const changedRows = rows
    .filter((row) => Math.abs(getSqnrDrift(row)) >= 0.05)
    .sort((first, second) => Math.abs(getSqnrDrift(second)) - Math.abs(getSqnrDrift(first)));
  const renderDrift = (drift, row) => [
    renderDelta(`${formatSigned(drift)} dB ${drift > 0 ? "better" : "worse"}`, Math.sign(drift)),
    row.acceptance && row.change === "unchanged" && [" ", renderBadge("accepted")],
  ];
  const columns = [
    MODEL_COLUMN,
    TARGET_COLUMN,
    { title: "Change", text: true, value: getSqnrDrift, render: renderDrift },
    { title: "Course", text: true, value: getSqnrDrift, render: (_, row) => renderSparkline(row) },
  ];
  return el(
    "div.pair",
    { id: "trends" },
    renderCard("Status over runs", "Each run whose results changed. Click one to see how.", renderStatusChart()),
    changedRows.length > 0 &&
      renderCard(
        "Largest changes",
        "Of the SQNR, since each row's first run.",
        renderTable(columns, changedRows, { maxRows: 6, getLink: getRowLink }),
      ),
  );
}
