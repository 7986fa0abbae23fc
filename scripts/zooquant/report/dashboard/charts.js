// plotly.js takes almost a second to initialize, so it loads when the first chart enters the viewport.

const SERIES_COUNT = 6;
let plotlyLoaded;
const getColor = (role) => getComputedStyle(document.documentElement).getPropertyValue(`--${role}`).trim();
const getSeriesColor = (index) => getColor(`series-${index % SERIES_COUNT}`);

/** plotly.js interprets HTML tags in all text. */
const escapeMarkup = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
const truncateLabel = (text, maxLength) =>
  escapeMarkup(text.length > maxLength ? `${text.slice(0, maxLength / 2)}…${text.slice(1 - maxLength / 2)}` : text);
const formatHoverText = (title, ...lines) =>
  [`<b>${truncateLabel(title, 70)}</b>`, ...lines.filter(Boolean).map(escapeMarkup)].join("<br>");

function buildLayout(layout) {
  const makeAxis = (overrides = {}) => ({
    gridcolor: getColor("line"),
    linecolor: getColor("line"),
    zeroline: false,
    automargin: true,
    ...overrides,
    title: { text: overrides.title, standoff: 8 },
  });
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: getColor("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 10, r: 10, t: 10, b: 10 },
    hoverlabel: {
      bgcolor: getColor("card"),
      bordercolor: getColor("line"),
      font: { color: getColor("text") },
      align: "left",
    },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    ...layout,
    xaxis: makeAxis({ showgrid: false, ...layout.xaxis }),
    yaxis: makeAxis(layout.yaxis),
    ...(layout.yaxis2 && { yaxis2: makeAxis(layout.yaxis2) }),
  };
}

/** `label` describes the chart to screen readers. The element's `drawn` resolves once plotly.js has drawn it. */
function renderChart(label, traces, layout, { height = 260, onSelect } = {}) {
  const container = el("div.chart", { style: `height:${height}px`, role: "img", "aria-label": label });
  const { promise, resolve } = Promise.withResolvers();
  const observer = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    await (plotlyLoaded ??= readElementText("plotly-source").then((source) =>
      document.head.append(el("script", source)),
    ));
    if (!container.isConnected) return;
    const options = { displayModeBar: false, responsive: true, showTips: false };
    await Plotly.newPlot(container, traces.filter(Boolean), buildLayout(layout), options);
    if (onSelect) container.on?.("plotly_click", (event) => onSelect(event.points[0]));
    resolve();
  });
  observer.observe(container);
  return Object.assign(container, { drawn: promise });
}

/** Changes the layout of a chart once it is drawn, unless it has left the page by then. */
const updateLayout = (chart, changes) => chart.drawn.then(() => chart.isConnected && Plotly.relayout(chart, changes));

/** Like `setChildren`, and releases the charts among the old children. */
function replaceContent(parent, ...children) {
  parent.querySelectorAll(".js-plotly-plot").forEach((container) => Plotly.purge(container));
  setChildren(parent, children);
}
