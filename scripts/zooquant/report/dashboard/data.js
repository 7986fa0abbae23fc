// Access to the page's data, and the addresses of its views.

const DATA = JSON.parse(document.getElementById("overview-data").textContent);
const DOM_READY = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
const readElementText = (id) => DOM_READY.then(() => document.getElementById(id).textContent);
const EXACT_DB = 100; // above this SQNR, only float rounding differs

let blobLines;

/** Unpacks a value that `BlobStore.add` stored. */
async function loadBlob(index) {
  blobLines ??= readElementText("blobs").then((text) => text.split("\n"));
  const bytes = Uint8Array.from(atob((await blobLines)[index]), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

/** Turns {column: values} into one object per row. */
function transposeColumns(columns) {
  const entries = Object.entries(columns);
  return (entries[0]?.[1] ?? []).map((_, index) =>
    Object.fromEntries(entries.map(([key, values]) => [key, values[index]])),
  );
}

async function loadDetails(row) {
  const details = await loadBlob(row.details_blob);
  return { ...row, ...details, layers: transposeColumns(details.layers) };
}

/** Returns the last point of a row's trend up to a run; its index is that of the run which stores the result. */
const findTrendPoint = (row, runIndex) => row.trend.findLast(([index]) => index <= runIndex);

/** Expands a row's change points to one entry per run of the history. */
const expandHistory = (row) =>
  DATA.runs.map((run, index) => {
    const [, status, sqnr, score, floatScore] = findTrendPoint(row, index) ?? [];
    return { run, runNumber: index + 1, status, sqnr, score, floatScore };
  });

/** Returns the index of the last run with this label, or whose id, time or commit starts with `name`; else -1. */
function findRunIndex(name) {
  const index = DATA.runs.findLastIndex((run) => run.label === name);
  const prefix = name.replace(" ", "T");
  return index >= 0 || prefix.length < 4
    ? index
    : DATA.runs.findLastIndex((run) => [run.run, run.time, run.git_commit].some((text) => text?.startsWith(prefix)));
}

const getDisplayStatus = (row) =>
  row.stage === "report" ? "unchecked" : row.change === "regressed" ? "regressed" : row.status;
const getScoreSign = (row) => (row.higher_is_better === false ? -1 : 1);

const getParameters = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const buildLink = (parameters) => `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
const getRowLink = ({ model, target }, layer) => buildLink({ model, target, layer });
const getCompareLink = (before, after, row) => buildLink({ before, after, model: row?.model, target: row?.target });

/** Changes parameters of the current view, without a new entry in the browser's history. */
const replaceParameters = (changes) => location.replace(buildLink({ ...getParameters(), ...changes }));
