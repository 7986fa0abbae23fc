// DOM helpers. Data is inserted only as text nodes and attribute values, never as HTML.

const MAX_UNSPLIT_LENGTH = 20;
const NAME_TAIL_LENGTH = 12;

/** Creates an element from "tag.class.class", optional attributes, and children. Skips null and false children. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path", "circle"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Where a name does not fit, the style sheet shortens its first part, so that both of its ends stay visible. */
function renderName(text) {
  const characters = [...text];
  const tail = characters.length > MAX_UNSPLIT_LENGTH && characters.splice(-NAME_TAIL_LENGTH);
  return el("bdi.name", { title: text }, el("span", characters.join("")), tail && el("span", tail.join("")));
}

const renderNameLink = (text, href) => el("a.link", { href, "aria-label": text }, renderName(text));
const renderModelName = (row) =>
  row.sweep
    ? el("span.combination", { title: row.model }, renderName(row.sweep), " ", el("small", describeCombination(row)))
    : renderName(row.model);
const renderModelLink = (row, href = getRowLink(row)) =>
  el("a.link", { href, "aria-label": row.sweep ? null : row.model }, renderModelName(row));
const renderBadge = (label) => el(`span.badge.${label}`, label);
const renderChips = (texts) => texts?.length > 0 && texts.map((text) => el("span.chip", text));
const renderCard = (title, hint, ...content) =>
  el("section.card", el("h2", title), hint && el("p.hint", hint), content);
const withId = (id, element) => Object.assign(element, { id });
const renderDefinitions = (pairs) =>
  el(
    "dl",
    pairs.map(([term, text]) => Boolean(text) && [el("dt", term), el("dd", text)]),
  );
const renderBar = (fraction, kind) =>
  el(`span.bar.${kind}`, el("i", { style: `width:${100 * Math.max(0, Math.min(1, fraction))}%` }));
const renderTile = (title, value, caption) =>
  value != null && el("div.tile", el("span.muted", title), el("b", value), el("span.muted", caption));

/** A signed number in the colour of `direction`: 1 is better, -1 worse, and 0 not significant. */
const renderDelta = (text, direction) =>
  el(["b.worse", "span.muted", "b.better"][direction + 1], { title: ["worse", null, "better"][direction + 1] }, text);

/** `options` are [value, text] pairs. */
const renderSelect = (label, options, onChange) =>
  el(
    "select",
    { "aria-label": label, onchange: (event) => onChange(event.target.value) },
    options.map(([value, text]) => el("option", { value }, text)),
  );

/** Sets the parameter of the address that is named like `label`. Its id keeps it focused when the view is rebuilt. */
function renderParameterChoice(label, value, options) {
  const parameter = label.toLowerCase();
  const select = renderSelect(label, options, (choice) => replaceParameters({ [parameter]: choice }));
  return options.length > 1 && el("label.muted", label, Object.assign(select, { value, id: `${parameter}-choice` }));
}

/** The heading of every view but the overview. */
const renderHeading = (title, hint, ...controls) =>
  el(
    "section.headline",
    el("div", el("a.hint", { href: overviewLink }, "← All models"), el("h1", title), hint && el("p.hint", hint)),
    controls,
  );

/** Config lines with a button that copies them. Without clipboard access, it leaves them selected. */
function renderConfigLines(text) {
  const lines = el("pre", text.trimEnd());
  async function copyLines({ target }) {
    getSelection().selectAllChildren(lines);
    target.textContent = await (async () => navigator.clipboard.writeText(text))().then(
      () => "Copied",
      () => "Selected",
    );
  }
  return el("div.config", lines, el("button.plain", { onclick: copyLines }, "Copy"));
}
