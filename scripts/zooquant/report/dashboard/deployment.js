// What a row gives to deploy: its files, their verification, and their cost on the device.

const COST_HINTS = {
  arena_bytes: "of tensor arena",
  npu_cycles: `per inference: ${CYCLES_HINT}`,
};

/** The page lies in results/, so a link works as long as the page has not been moved. */
function renderFileLink(path) {
  const href = path
    .replace(/^results\//, "")
    .split("/")
    .map(encodeURIComponent)
    .join("/");
  return el("div", el("a.link", { href }, el("code", path)));
}

function renderVerification(row) {
  if (row.verification_error) return el("b.worse", row.verification_error);
  return row.verified
    ? [el("b.better", "✓ "), row.verified]
    : "No runtime has run these files; the figures are the simulator's.";
}

function renderDeployment(row) {
  if (!row.files) return null;
  const describeCost = (column) => [
    COST_TITLES[column] ?? column,
    row[column] != null && [
      el("b", { title: row[column].toLocaleString("en") }, formatCost(row[column], column)),
      el("span.muted", " ", COST_HINTS[column]),
    ],
  ];
  const fallbackColumns = [
    makeTextColumn("On the CPU", "operator"),
    makeTextColumn("Layer", "tensor", (tensor) => renderLayerLink(row, tensor)),
    makeTextColumn("Reason", "reason", renderWrapped),
  ];
  const files = renderDefinitions([
    ["Files", row.files.map(renderFileLink)],
    ["Verified in", renderVerification(row)],
    ["Custom operators", renderChips(row.custom_operators)],
    ["Operators to register", renderChips(row.runtime_operators)],
  ]);
  const costs = renderDefinitions(DATA.cost_columns.filter((column) => column !== "weight_bytes").map(describeCost));
  return withId(
    "deployment",
    renderCard(
      "Deployment",
      null,
      el("div.pair", files, costs.hasChildNodes() && costs),
      row.cpu_fallbacks?.length > 0 && renderTable(fallbackColumns, row.cpu_fallbacks, { maxRows: 6 }),
    ),
  );
}
