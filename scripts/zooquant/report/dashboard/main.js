// Routes the URL hash to a view. A view has `content`, and may have a `title` and an `update` for its own parameters.

const THEME_KEY = "zooquant-theme";
const viewElement = document.getElementById("view");
const darkPreference = matchMedia("(prefers-color-scheme: dark)");
let currentView = {};
let overviewLink = "#";
let overviewScrollY = 0;

const renderMissingView = (message) => ({ content: renderHeading("Not in this report", message) });

/** Returns the view's key, which changes with the parameters that `update` cannot apply, and its render function. */
function resolveRoute(parameters) {
  const { model, target, sweep, before, after, accuracy, size } = parameters;
  if (before) return [["compare", before, after], () => renderCompareView(parameters)];
  if (!sweep && !model) return [["overview"], renderOverview];
  const rows = DATA.rows.filter((row) =>
    sweep ? row.sweep === sweep : row.model === model && (!target || row.target === target),
  );
  if (!rows.length) {
    const name = sweep ?? joinPresent([model, target], " on ");
    return [["missing", name], () => renderMissingView(`The last run has no row for “${name}”.`)];
  }
  if (sweep) return [["sweep", sweep, accuracy, size], () => renderSweepView(rows, parameters)];
  return [["model", model, target], () => (target ? renderRowView(rows[0]) : renderTargetsView(rows))];
}

async function renderRoute({ isRepaint = false } = {}) {
  const [hash, parameters] = [location.hash, getParameters()];
  const [keyParts, render] = resolveRoute(parameters);
  const [kind, key] = [keyParts[0], JSON.stringify(keyParts)];
  if (kind === "overview") overviewLink = hash || "#";
  const previous = currentView;
  if (key === previous.key && !isRepaint) return previous.update?.(parameters);
  const view = await render();
  if (hash !== location.hash) return;
  const [focusedId, previousScrollY] = [document.activeElement?.id, scrollY];
  if (previous.kind === "overview") overviewScrollY = previousScrollY;
  currentView = { ...view, kind, key };
  replaceContent(viewElement, view.content);
  document.title = joinPresent([view.title, "zooquant"]);
  if (!isRepaint) scrollTo(0, 0);
  await view.update?.(parameters);
  if (previous.key && (isRepaint || kind === "overview")) scrollTo(0, isRepaint ? previousScrollY : overviewScrollY);
  if (previous.key) (document.getElementById(focusedId || "view") ?? viewElement).focus({ preventScroll: true });
}

/** Returns the stored theme after storing `theme`, if one is given. A sandboxed page has no storage. */
function accessStoredTheme(theme) {
  try {
    if (theme) localStorage.setItem(THEME_KEY, theme);
    return localStorage.getItem(THEME_KEY);
  } catch {
    return theme;
  }
}

function applyTheme(choice) {
  const theme = accessStoredTheme(choice) ?? (darkPreference.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  themeSwitch.setAttribute("aria-checked", theme === "dark");
  renderRoute({ isRepaint: true }); // charts hold the old colours
}

const themeSwitch = el(
  "button.switch",
  {
    id: "theme",
    role: "switch",
    onclick: () => applyTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark"),
  },
  "Dark theme",
);

function renderHeader() {
  const { run, label, time, git_commit: commit } = DATA.run;
  const runCount = `${formatCount(DATA.runs.length, "run")} in the history`;
  const compareLink = DATA.runs.length > 1 && getCompareLink(DATA.runs.at(-2).run, DATA.runs.at(-1).run);
  return [
    el("a.brand", { href: "#" }, "zooquant"),
    label && el("span.chip", renderName(label)),
    el(
      "span.muted",
      { title: run },
      joinPresent([formatTime(time), commit && `commit ${commit.slice(0, 8)}`, runCount]),
    ),
    compareLink && el("a.link", { href: compareLink }, "Compare runs"),
    themeSwitch,
  ];
}

setChildren(document.getElementById("top"), renderHeader());
addEventListener("hashchange", () => renderRoute());
darkPreference.addEventListener("change", () => applyTheme());
applyTheme();
