// The differences between two runs. report/diff.py computes the same for `zooquant diff`.

const FIGURE_COLUMNS = { score: "quantized_score", sqnr_db: "sqnr_db", typical_sqnr_db: "typical_sqnr_db" };
const OUTCOMES = ["did not run", "missed", "met"];
const HASH_DESCRIPTIONS = {
  model_hash: "model",
  calibration_hash: "calibration data",
  evaluation_hash: "evaluation data",
};
const storedResults = new Map();
const getRowKey = ({ model, target }) => JSON.stringify([model, target]);

/** Returns the results that a run stores, by row key. `deviations` has each fold's deviation from each figure. */
async function unpackResults(runIndex) {
  const { columns, has_folds: hasFolds, folds } = await loadBlob(DATA.runs[runIndex].results_blob);
  let foldIndex = 0;
  const results = transposeColumns(columns).map((result, index) => {
    if (!hasFolds[index]) return result;
    const deviations = Object.entries(folds).map(([figure, { scales, levels, empty }]) => [
      figure,
      levels[foldIndex].map((level) => (level === empty ? null : level * scales[foldIndex])),
    ]);
    foldIndex += 1;
    return { ...result, deviations: Object.fromEntries(deviations) };
  });
  return new Map(results.map((result) => [getRowKey(result), result]));
}

async function loadResult(row, runIndex) {
  if (!storedResults.has(runIndex)) storedResults.set(runIndex, unpackResults(runIndex));
  return (await storedResults.get(runIndex)).get(getRowKey(row));
}

/** Returns the half-width of the paired 95 % interval, as `metrics.paired.estimate_change` does, or null. */
function estimateMargin(before, after) {
  const differences = before.flatMap((old, fold) => (old == null && after[fold] == null ? [] : [after[fold] - old]));
  const count = differences.length;
  if (count < 2) return null;
  const mean = differences.reduce((sum, each) => sum + each) / count;
  const sumOfSquares = differences.reduce((sum, each) => sum + (each - mean) ** 2, 0);
  const freedom = count - 1;
  const quantile =
    [12.706, 4.303, 3.182, 2.776][freedom - 1] ??
    1.96 + 2.3723 / freedom + 2.8225 / freedom ** 2 + 2.5558 / freedom ** 3;
  return quantile * Math.sqrt((freedom / count) * sumOfSquares);
}

function listFigureChanges(before, after) {
  const hasSameMetric = before.metric === after.metric && [after.labels, null].includes(before.labels);
  const titles = { score: getMetricLabel(after), sqnr_db: "SQNR dB", typical_sqnr_db: "Typical SQNR dB" };
  return Object.entries(FIGURE_COLUMNS).flatMap(([figure, column]) => {
    const values = [before[column], after[column]];
    if (values.includes(null) || values[0] === values[1] || (figure === "score" && !hasSameMetric)) return [];
    const size = values[1] - values[0];
    const hasFolds = before.deviations && after.deviations;
    const margin = hasFolds ? estimateMargin(before.deviations[figure], after.deviations[figure]) : null;
    const sign = Math.sign(size) * (figure === "score" ? getScoreSign(after) : 1);
    const direction = margin != null && Math.abs(size) > margin ? sign : 0;
    return [{ figure, title: titles[figure], values, size, margin, direction }];
  });
}

/** Returns a [name, before, after] for each input, setting and tool that differs. */
function listInputChanges(before, after) {
  const hashes = Object.entries(HASH_DESCRIPTIONS)
    .filter(([column]) => before.model_hash && after.model_hash && before[column] !== after[column])
    .map(([column, name]) => [name, ...[before, after].map((result) => result[column]?.slice(0, 8) ?? "none")]);
  const listKeyChanges = (column, placeholder) => {
    if (!before[column] || !after[column]) return [];
    const mappings = [before, after].map((result) => JSON.parse(result[column]));
    const formatValues = (key) => mappings.map((each) => (key in each ? formatSetting(each[key]) : placeholder));
    return Object.keys({ ...mappings[0], ...mappings[1] })
      .map((key) => [key, ...formatValues(key)])
      .filter(([, first, second]) => first !== second);
  };
  return { inputs: [...hashes, ...listKeyChanges("settings", "default")], tools: listKeyChanges("tools", "unknown") };
}

/** Returns how a row differs between two runs, or null. `sources` are the runs that store its two results. */
async function compareRow(row, runIndices) {
  const points = runIndices.map((index) => findTrendPoint(row, index));
  const sources = points.map((point) => (point?.length > 1 ? point[0] : null));
  if (sources[0] === sources[1]) return null;
  const identity = { model: row.model, target: row.target, sweep: row.sweep, row, sources };
  if (sources.includes(null)) return { ...identity, verdict: sources[0] == null ? "added" : "removed" };
  const [before, after] = await Promise.all(sources.map((index) => loadResult(row, index)));
  const outcomes = [before, after].map((each) => (each.status === "error" ? 0 : each.within_limits === false ? 1 : 2));
  const figures = listFigureChanges(before, after);
  const costs = DATA.cost_columns
    .map((column) => ({ column, values: [before[column], after[column]] }))
    .filter(({ values }) => !values.includes(null) && values[0] !== values[1]);
  const { inputs, tools } = listInputChanges(before, after);
  if (outcomes[0] === outcomes[1] && !figures.length && !costs.length && !inputs.length) return null;
  const directions = [outcomes[1] - outcomes[0], ...figures.map(({ direction }) => direction)];
  const verdict = Math.min(...directions) < 0 ? "worse" : Math.max(...directions) > 0 ? "better" : "changed";
  const isDetailed = Boolean(before.deviations && after.deviations);
  return { ...identity, verdict, outcomes, figures, costs, inputs: [...inputs, ...tools], isDetailed };
}

/** Returns a row's layers in each of the runs `sources`. An entry without `tensors` has those of the one before. */
async function loadLayerHistory(row, sources) {
  const entries = await loadBlob(row.layers_blob);
  return sources.map((source) => {
    const entry = entries.find(({ run }) => run === source);
    const { tensors } = entries.findLast(({ run, tensors }) => run <= source && tensors);
    return tensors.map((tensor, index) => ({ tensor, sqnr_db: entry.sqnr_db[index] }));
  });
}
