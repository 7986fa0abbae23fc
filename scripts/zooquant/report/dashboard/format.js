// Numbers, times and names as text.

/** Wraps a formatter so that it returns null for a missing value. */
const skipNull =
  (format) =>
  (value, ...rest) =>
    value == null ? null : format(value, ...rest);
const formatFixed = skipNull((value, digits = 1) =>
  value
    .toFixed(digits)
    .replace(/^-(?=[0.]*$)/, "")
    .replace("-", "−"),
);
const formatSigned = skipNull(
  (value, digits = 1) => (+value.toFixed(digits) > 0 ? "+" : "") + formatFixed(value, digits),
);
const formatDecibels = skipNull((value) => `${formatFixed(value)} dB`);
const formatShort = skipNull((value) => String(+value.toPrecision(3)).replace(/^-/, "−"));
const formatPercent = skipNull((share) => `${formatFixed(100 * share, [0, 1].includes(share) ? 0 : 1)} %`);
const formatWithPrefix = skipNull((value, unit) => {
  const step = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${formatShort(value / 1000 ** step)} ${["", "k", "M", "G", "T"][step]}${unit}`.trim();
});
const formatTime = skipNull((time) => `${time.slice(0, 10)} ${time.slice(11, 16)} UTC`);
const formatCount = skipNull((count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`);
const formatInterval = (low, high, digits) => `${formatSigned(low, digits)} to ${formatSigned(high, digits)}`;
const joinPresent = (parts, separator = " · ") => parts.filter(Boolean).join(separator);

const COST_TITLES = {
  weight_bytes: "Weights",
  file_bytes: "File size",
  arena_bytes: "Arena",
  sram_bytes: "SRAM",
  flash_bytes: "Flash",
  npu_cycles: "NPU cycles",
  cpu_operators: "CPU operators",
};
const CYCLES_HINT = "Vela's estimate, not a measurement";
const formatCost = (value, column) => formatWithPrefix(value, column.endsWith("_bytes") ? "B" : "");

const getMetricLabel = (row) => row.metric && row.metric + (row.labels === "float" ? " vs float" : "");
const getLayerName = (layer) => layer.module ?? layer.tensor;
const formatRunLabel = (run) => joinPresent([run.label, formatTime(run.time), run.git_commit?.slice(0, 8)]);

function describeRun(id) {
  const index = DATA.runs.findIndex((run) => run.run === id);
  return index < 0 ? id : `run ${index + 1} (${DATA.runs[index].label ?? formatTime(DATA.runs[index].time)})`;
}

/** Returns the [key, value] pairs in the name of a sweep's combination. */
const listSweptValues = (row) =>
  row.model
    .slice(row.sweep.length + 1)
    .split(/,(?=[\w.]+=)/)
    .map((pair) => pair.split(/=(.*)/s, 2));
const describeCombination = (row) =>
  listSweptValues(row)
    .map(([key, value]) => `${key.split(".").at(-1)} ${value}`)
    .join(", ");
