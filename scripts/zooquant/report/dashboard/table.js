// Sortable tables.

const COLLATOR = new Intl.Collator("en", { numeric: true });

const makeNumberColumn = (title, field, format = formatFixed, hint = null) => ({
  title,
  hint,
  value: (item) => item[field],
  render: (value) => format(value),
});
const makeTextColumn = (title, field, render = null) => ({
  title,
  text: true,
  value: (item) => item[field],
  render: render && skipNull(render),
});
const makeCostColumn = (column) =>
  makeNumberColumn(
    COST_TITLES[column] ?? column,
    column,
    (value) => formatCost(value, column),
    column === "npu_cycles" ? CYCLES_HINT : null,
  );
const renderWrapped = (text) => el("span.wrapped", text);

/** Follows `href` as a click on a link would. */
function followRowLink(event, href) {
  if (event.target.closest("a, button") || event.button > 1 || !getSelection().isCollapsed) return;
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.button === 1) open(href, "_blank");
  else location.hash = href;
}

/**
 * A column has a `title` and a `value`, and may have `render`, `text` and `hint`. One without any value is omitted.
 * A sort order is a column's title, after "-" if descending. With `onSort`, the caller applies it through `draw`.
 */
function renderTable(allColumns, allItems, { maxRows = 100, getLink, onSort } = {}) {
  const columns = allColumns.filter((column) => allItems.some((item) => column.value(item) != null));
  let [items, sortOrder, currentItem] = [allItems, "", null];
  const body = el("tbody");
  const footer = el("div.more");
  const headers = columns.map(({ title, text, hint }) => {
    const onclick = () => (onSort ?? ((order) => draw(items, order)))(sortOrder === title ? `-${title}` : title);
    return el(text ? "th" : "th.number", { title: hint, scope: "col" }, el("button", { onclick }, title));
  });

  function sortItems() {
    const direction = sortOrder.startsWith("-") ? -1 : 1;
    const index = columns.findIndex(({ title }) => title === sortOrder.replace(/^-/, ""));
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[index]?.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    if (index < 0) return items;
    return items.toSorted((...pair) => {
      const [first, second] = pair.map(columns[index].value);
      if (first == null || second == null) return (first == null) - (second == null);
      return direction * (typeof first === "string" ? COLLATOR.compare(first, second) : first - second);
    });
  }

  function renderRow(item) {
    const cells = columns.map(({ text, value, render }) =>
      el(text ? "td" : "td.number", render ? render(value(item), item) : value(item)),
    );
    const href = getLink?.(item);
    const onclick = (event) => followRowLink(event, href);
    return Object.assign(href ? el("tr.selectable", { onclick, onauxclick: onclick }, cells) : el("tr", cells), {
      item,
    });
  }

  /** Highlights the row of `item` in place, so that keyboard focus stays where it is. */
  function select(item) {
    currentItem = item;
    for (const row of body.rows) row.classList.toggle("current", row.item === item);
  }

  function showAll() {
    const firstHiddenIndex = maxRows;
    maxRows = Infinity;
    draw(items, sortOrder);
    body.rows[firstHiddenIndex].querySelector("a")?.focus({ preventScroll: true });
  }

  function draw(visibleItems, order = "") {
    [items, sortOrder] = [visibleItems, order];
    setChildren(body, sortItems().slice(0, maxRows).map(renderRow));
    select(currentItem);
    const showAllButton = el("button.plain", { onclick: showAll }, `Show all ${items.length}`);
    setChildren(footer, items.length > maxRows && showAllButton, !items.length && "Nothing matches.");
  }

  draw(items);
  const table = el("table", el("thead", el("tr", headers)), body);
  return Object.assign(el("div", el("div.scroll", table), footer), { draw, select });
}

/** A table that cannot be sorted, from a list of cells for each line. `kind` is its class. */
function renderFixedTable(kind, titles, lines) {
  const renderLine = (tag, cells) =>
    el(
      "tr",
      titles.map((_, index) => el(tag, cells[index])),
    );
  const table = el(
    `table.${kind}`,
    el("thead", renderLine("th", titles)),
    el(
      "tbody",
      lines.map((cells) => renderLine("td", cells)),
    ),
  );
  return el("div.scroll", { tabindex: 0 }, table);
}
