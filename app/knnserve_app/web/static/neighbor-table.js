// The table of a sample's nearest neighbors.

import { createHtml, renderCaption, renderName } from "./dom.js";
import { computeSum, findDistinctPrecision, formatNumber, formatPercent } from "./numbers.js";
import { renderExcerpt } from "./text.js";
import { formatVector } from "./vectors.js";

const MAX_FEATURE_COLUMNS = 20;

/**
 * @typedef {object} Column
 * @property {Node|string} title
 * @property {string} [alignClass]
 * @property {(neighbor: object) => Node|string} renderCell
 * @property {Node|string|false} [sampleCell] The content of the sample's row, if it has this column.
 */

/** Render a number, a string, a vector, or null for a missing value. */
export function renderValue(value, precision = 7) {
  if (typeof value === "number") return formatNumber(value, precision);
  if (Array.isArray(value)) return formatVector(value);
  return value === null ? createHtml("i", {}, "empty") : renderExcerpt(value);
}

/** Render a row number. If the row has `features`, it is a button that passes them to `onSelectRow`. */
export function renderRowLink({ row, features }, onSelectRow) {
  if (!features) return String(row);
  const button = createHtml("button", { class: "link", title: `Use row ${row} as the input` }, String(row));
  button.addEventListener("click", () => onSelectRow(features));
  return button;
}

/** Create a column whose numbers have enough precision to be distinguishable. */
function createValueColumn(title, neighbors, getValue, sampleValue) {
  const precision = findDistinctPrecision([sampleValue, ...neighbors.map(getValue)].filter(Number.isFinite), 7);
  return {
    title: renderName(title),
    alignClass: neighbors.some((neighbor) => typeof getValue(neighbor) === "number") ? "numeric" : "",
    renderCell: (neighbor) => renderValue(getValue(neighbor), precision),
    sampleCell: sampleValue !== undefined && renderValue(sampleValue, precision),
  };
}

/** Create a column without digit grouping, because a metadata number may be an identifier or a postcode. */
const createMetadataColumn = (name) => ({
  title: renderName(name),
  renderCell: ({ columns }) => renderValue(columns[name] && String(columns[name])),
});

/** Render a class label after its color swatch. */
export function renderClassLabel(model, label, palette) {
  const swatch = createHtml("i", { class: `swatch ${palette.getColorClass(model.labels.indexOf(label))}` });
  return createHtml("span", { class: "class-label" }, swatch, renderName(label));
}

function createTargetColumn(model, neighbors, palette) {
  if (!model.labels.length) return createValueColumn(model.target, neighbors, ({ value }) => value);
  return { title: renderName(model.target), renderCell: ({ label }) => renderClassLabel(model, label, palette) };
}

/** Keep the first `columnCount` columns of `table` visible while it scrolls horizontally. */
function freezeColumns(table, columnCount) {
  const rows = Array.from(table.rows, (row) => [...row.cells].slice(0, columnCount));
  for (const cell of rows.flat()) cell.classList.add("frozen");
  // A sticky cell's offset is the width of the preceding columns, which page.css cannot compute.
  const [headerCells] = rows;
  const observer = new ResizeObserver(() => {
    const widths = headerCells.map((cell) => cell.getBoundingClientRect().width);
    for (const index of widths.keys()) table.style.setProperty(`--offset${index}`, `${computeSum(widths.slice(0, index))}px`);
  });
  for (const cell of headerCells) observer.observe(cell);
}

/**
 * Render the table and its caption. Features that are metadata columns or in `filteredColumns` come
 * first, then the others by descending importance. `onSelectRow` receives a selected row's features.
 */
export function renderNeighborTable(model, sample, neighbors, palette, onSelectRow, filteredColumns) {
  const rankedFeatures = [...model.features]
    .sort((a, b) => (b.importance ?? 0) - (a.importance ?? 0) || b.weight - a.weight)
    .map(({ name }) => name);
  const pinnedFeatures = [...model.shown, ...filteredColumns].filter((name) => rankedFeatures.includes(name));
  const displayedFeatures = model.exposes_rows
    ? [...new Set([...pinnedFeatures, ...rankedFeatures.slice(0, MAX_FEATURE_COLUMNS)])]
    : [];
  const frozenColumns = [
    "id" in neighbors[0] && { title: "Id", renderCell: ({ id }) => renderName(id) },
    createTargetColumn(model, neighbors, palette),
  ].filter(Boolean);
  const columns = [
    ...frozenColumns,
    ...model.shown.filter((name) => ![model.target, ...pinnedFeatures].includes(name)).map(createMetadataColumn),
    { title: "Distance", alignClass: "numeric", renderCell: ({ distance }) => distance.toPrecision(4) },
    { title: "Weight", alignClass: "numeric", renderCell: ({ weight }) => formatPercent(weight) },
    ...displayedFeatures.map((name) => createValueColumn(name, neighbors, ({ features }) => features[name], sample[name])),
  ];

  const renderCells = (tag, getContent) =>
    columns.map((column) => createHtml(tag, { class: column.alignClass ?? "" }, getContent(column)));
  const renderRow = (attributes, header, getContent) =>
    createHtml("tr", attributes, createHtml("th", { scope: "row" }, header), renderCells("td", getContent));
  const renderNeighbor = (neighbor) => renderRow({}, renderRowLink(neighbor, onSelectRow), (column) => column.renderCell(neighbor));
  const table = createHtml(
    "table",
    { id: "neighbors", "aria-label": "Neighbours" },
    createHtml(
      "thead",
      {},
      createHtml("tr", {}, createHtml("th", {}, "Row"), renderCells("th", ({ title }) => title)),
      model.exposes_rows && renderRow({ class: "selected" }, "Your sample", ({ sampleCell }) => sampleCell),
    ),
    createHtml("tbody", {}, neighbors.map(renderNeighbor)),
  );
  freezeColumns(table, 1 + frozenColumns.length);
  const caption = renderCaption(
    "Rows are numbered from 0 in the training table, excluding its header.",
    model.exposes_rows ? " Select a row number to use that row as the input." : " This server does not expose their features.",
    model.exposes_rows &&
      model.features.length > displayedFeatures.length &&
      ` Only the ${displayedFeatures.length} most important features are displayed.`,
  );
  return [createHtml("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Neighbours" }, table), caption];
}
