// Text from logs enters the document only as text nodes and attribute values, never as markup.
const PAGE_SIZE = 200;
const BEHAVIOR_NAMES = { dns_tunnel: "DNS tunnel" };
const PROTOCOL_NAMES = { 1: "icmp", 6: "tcp", 17: "udp", 58: "icmpv6", 132: "sctp" };
const UNIT_SCALES = {
  B: [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]],
  s: [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]],
};
const DURATION_TICKS = [0.01, 0.1, 0.3, 1, 3, 10, 20, 60, 180, 600, 1200, 3600, 10800, 28800, 86400];
const TIME_STEPS = [1, 5, 15, 60, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

const getElement = (id) => document.getElementById(id);
const incidents = JSON.parse(getElement("data").textContent);
const [list, detail, hostFilter] = ["incidents", "detail", "host-filter"].map(getElement);
const narrowScreen = matchMedia("(width < 60rem)");
const selectedBehaviors = new Set();
let visibleIncidents = [];
let selectedIndex = -1;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child != null));
  return element;
}

const createSpan = (className, text) => createElement("span", { className }, text);
const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const decimalFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const formatNumber = (value) => (Math.abs(value) >= 100 ? integerFormat : decimalFormat).format(value);
const formatName = (name) => BEHAVIOR_NAMES[name] ?? name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
const formatTime = (time) => (time === null ? "" : new Date(time).toISOString().slice(0, 19).replace("T", " "));

function formatPeriod(start, end) {
  const [first, last] = [start, end].map(formatTime);
  return first === last ? first : `${first} to ${last.startsWith(first.slice(0, 11)) ? last.slice(11) : last}`;
}

function formatQuantity(value, unit) {
  if (value === null) return "–";
  const scales = UNIT_SCALES[unit === "bytes" ? "B" : unit];
  const [scale, symbol] = scales?.find(([size]) => value >= size) ?? [1, unit ?? ""];
  return `${formatNumber(value / scale)}\u00a0${symbol}`.trim();
}

function formatService({ dest_port: port, protocol }) {
  const protocolName = protocol === null ? null : (PROTOCOL_NAMES[protocol] ?? `protocol ${protocol}`);
  const hasPort = port !== null && [6, 17, 132, null].includes(protocol);
  return [hasPort ? port : null, protocolName].filter((part) => part !== null).join("/");
}

// Returns the bits of an IPv4 or IPv6 address after its version, so that a network is a string prefix.
function toBits(address) {
  const joinBits = (groups, radix, width) => groups.map((group) => parseInt(group, radix).toString(2).padStart(width, "0")).join("");
  if (/^\d{1,3}(\.\d{1,3}){3}$/.test(address)) return "4" + joinBits(address.split("."), 10, 8);
  if (!/^[\da-f]*(:[\da-f]*){2,7}$/.test(address)) return null;
  const [head, tail] = address.split("::").map((part) => joinBits(part.split(":").filter(Boolean), 16, 16));
  if (tail === undefined && head.length !== 128) return null;
  return "6" + head.padEnd(128 - (tail?.length ?? 0), "0") + (tail ?? "");
}

// A whole address or a network matches exactly, so that 10.0.0.1 does not select 10.0.0.12. Other text is a substring.
function buildHostPredicate(query) {
  const [address, prefixLength] = query.split("/");
  const prefix = toBits(address)?.slice(0, prefixLength ? 1 + Number(prefixLength) : undefined);
  return (incident) => {
    const { src_ip: source, dest_ip: destination, domain } = incident;
    if (!prefix) return [source, destination, domain].some((text) => (text ?? "").toLowerCase().includes(query));
    incident.addressBits ??= [source, destination].map(toBits);
    return incident.addressBits.some((bits) => bits?.startsWith(prefix));
  };
}

function createPriority({ priority }) {
  const level = priority >= 75 ? "high" : priority >= 40 ? "medium" : "low";
  return createElement("span", { className: `priority ${level}`, title: `Priority ${priority}` }, Math.floor(priority));
}

function createRow(incident, index) {
  const peer = incident.domain ?? incident.dest_ip ?? "many hosts";
  const endpoints = createSpan("endpoints", `${incident.src_ip ?? "many sources"} → ${peer} `);
  endpoints.append(createSpan("muted", formatService(incident)));
  const row = createElement(
    "button",
    { className: "row", type: "button", tabIndex: index ? -1 : 0 },
    createPriority(incident),
    createSpan("behavior", formatName(incident.behavior)),
    endpoints,
    createSpan("muted", formatTime(incident.first_seen).slice(5, 16)),
    createSpan("muted summary", incident.summary),
  );
  row.onclick = () => selectIncident(narrowScreen.matches && index === selectedIndex ? -1 : index, { scroll: true });
  return createElement("li", {}, row);
}

// `bins` holds [start, end, count]. `toPosition` maps a value to [0, 1]. `ticks` holds [value, label].
function createChart(title, caption, bins, toPosition, ticks, formatBin) {
  const maxCount = bins.reduce((largest, [, , count]) => Math.max(largest, count), 1);
  const plot = createElement("div", { className: "plot", role: "img", ariaLabel: title });
  for (const [start, end, count] of bins) {
    const bar = createElement("div", { className: "bar", title: `${formatBin(start, end)}: ${formatNumber(count)}` });
    bar.style.left = `${100 * toPosition(start)}%`;
    bar.style.width = `calc(${100 * (toPosition(end) - toPosition(start))}% - 1px)`;
    bar.style.height = `${(100 * count) / maxCount}%`;
    plot.append(bar);
  }
  for (const [value, label] of ticks.filter(([value]) => toPosition(value) >= 0.03 && toPosition(value) <= 0.97)) {
    plot.appendChild(createSpan("tick", label)).style.left = `${100 * toPosition(value)}%`;
  }
  const chart = createElement("div", { className: "chart" }, `Peak: ${formatNumber(maxCount)} ${caption}`, plot);
  return createElement("div", {}, createElement("h3", {}, title), chart);
}

function createTimeline({ timeline: bins, last_seen: lastSeen }) {
  if (!bins?.length) return null;
  const binWidth = bins[0][1] - bins[0][0];
  const [first, last] = [bins[0][0], Math.max(bins.at(-1)[1], lastSeen)];
  const margin = Math.max(12 * binWidth - (last - first), 1000) / 2;
  const [start, end] = [first - margin, last + margin];
  const minStep = (end - start) / 5000;
  const step = TIME_STEPS.find((seconds) => seconds >= minStep) ?? 86400 * Math.ceil(minStep / 86400);
  const labelRange = step >= 86400 ? [5, 10] : [11, step < 60 ? 19 : 16];
  const ticks = [];
  for (let time = Math.ceil(start / step / 1000) * step * 1000; time < end; time += step * 1000) {
    ticks.push([time, formatTime(time).slice(...labelRange)]);
  }
  const toPosition = (time) => (time - start) / (end - start);
  const caption = `in ${formatQuantity(binWidth / 1000, "s")}`;
  return createChart("Timeline (UTC)", caption, bins, toPosition, ticks, formatTime);
}

function createIntervalHistogram({ intervals: bins }) {
  if (!bins?.length) return null;
  // A logarithmic axis with margins, on which a regular beacon is one narrow peak. The outer bins may be unbounded.
  const low = (bins[0][0] || bins[0][1] || 1) / 5;
  const high = (bins.at(-1)[1] ?? (bins.at(-1)[0] || 1)) * 5;
  const toPosition = (seconds) => Math.log(Math.max(seconds ?? high, low) / low) / Math.log(high / low);
  const ticks = DURATION_TICKS.filter((seconds) => seconds >= low && seconds <= high)
    .filter((_, index, all) => index % Math.ceil(all.length / 5) === 0)
    .map((seconds) => [seconds, formatQuantity(seconds, "s")]);
  const formatBin = (start, end) => `${formatQuantity(start, "s")} to ${formatQuantity(end, "s")}`;
  return createChart("Time between connections", "intervals", bins, toPosition, ticks, formatBin);
}

function createEvidence({ evidence }) {
  if (!evidence?.length) return [];
  const createTableRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  const rows = evidence.map(({ field, value, unit, baseline }) => {
    const ratio = baseline > 0 && value >= 2 * baseline ? `${formatNumber(value / baseline)}×` : "";
    const isShare = !unit && field.endsWith("_share");
    const format = (number) => (isShare && number !== null ? `${formatNumber(100 * number)}%` : formatQuantity(number, unit));
    return createTableRow("td", [formatName(field), format(value), format(baseline), ratio]);
  });
  const header = createTableRow("th", ["Measure", "Observed", "Baseline", "Ratio"]);
  return [createElement("h3", {}, "Evidence"), createElement("table", {}, header, ...rows)];
}

async function copyRule() {
  const [code, button] = ["rule", "copy-rule"].map(getElement);
  if (!code) return;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard access.
    getSelection().selectAllChildren(code);
    button.textContent = "Press Ctrl+C";
  }
}

function createRule({ rule }) {
  if (rule === null) return createElement("p", { className: "muted" }, "No rule can name this incident's peer.");
  const button = createElement("button", { id: "copy-rule", type: "button", ariaLive: "polite", onclick: copyRule }, "Copy");
  return createElement("div", { className: "rule" }, createElement("code", { id: "rule" }, rule), button);
}

function createHostLink(host) {
  const onclick = () => {
    hostFilter.value = host;
    selectedBehaviors.clear();
    applyFilters();
    getRow(Math.max(selectedIndex, 0))?.focus();
  };
  return host && createElement("button", { className: "link", type: "button", title: "Show its incidents", onclick }, host);
}

function renderDetail(incident) {
  const facts = Object.entries({
    Source: createHostLink(incident.src_ip),
    Destination: createHostLink(incident.dest_ip),
    Domain: createHostLink(incident.domain),
    Service: formatService(incident),
    Count: formatNumber(incident.count),
    "Seen (UTC)": formatPeriod(incident.first_seen, incident.last_seen),
  }).filter(([, value]) => value);
  const title = createElement("h2", {}, formatName(incident.behavior));
  const createFact = ([name, value]) => createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value));
  detail.replaceChildren(
    createElement("div", { className: "heading" }, createPriority(incident), title, createSpan("muted", incident.id)),
    createElement("p", {}, incident.summary),
    createElement("dl", {}, ...facts.map(createFact)),
    createElement("div", { className: "charts" }, createTimeline(incident), createIntervalHistogram(incident)),
    ...createEvidence(incident),
    createElement("footer", {}, createElement("h3", {}, "Allow-list rule, if this is harmless"), createRule(incident)),
  );
}

const getRow = (index) => list.children[index]?.firstChild;

// Rows are added a page at a time, so that filtering stays fast with tens of thousands of incidents.
function renderRows(rowCount) {
  const end = Math.min(Math.ceil(rowCount / PAGE_SIZE) * PAGE_SIZE, visibleIncidents.length);
  for (let index = list.children.length; index < end; index++) list.append(createRow(visibleIncidents[index], index));
  getElement("show-more").hidden = list.children.length === visibleIncidents.length;
}

function selectIncident(index, { scroll = false } = {}) {
  const incident = visibleIncidents[index];
  selectedIndex = incident ? index : -1;
  detail.hidden = !incident;
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  if (!incident) {
    detail.replaceChildren();
    document.querySelector("main").append(detail);
    return;
  }
  renderRows(index + 1);
  const row = getRow(index);
  for (const other of list.querySelectorAll('.row[tabindex="0"]')) other.tabIndex = -1;
  Object.assign(row, { tabIndex: 0, ariaCurrent: "true" });
  renderDetail(incident);
  detail.scrollTop = 0;
  (narrowScreen.matches ? row.parentNode : document.querySelector("main")).append(detail);
  if (scroll) {
    row.focus({ preventScroll: true });
    row.scrollIntoView({ block: "nearest" });
  }
}

function applyFilters() {
  const query = hostFilter.value.trim().toLowerCase();
  const previous = visibleIncidents[selectedIndex];
  const hostIncidents = incidents.filter(buildHostPredicate(query));
  const groups = Map.groupBy(hostIncidents, (incident) => incident.behavior);
  for (const button of getElement("behavior-filter").children) {
    button.ariaPressed = String(selectedBehaviors.has(button.value));
    button.lastChild.textContent = formatNumber(groups.get(button.value)?.length ?? 0);
  }
  visibleIncidents = hostIncidents.filter(({ behavior }) => !selectedBehaviors.size || selectedBehaviors.has(behavior));
  const isFiltered = Boolean(query || selectedBehaviors.size);
  const total = `${formatNumber(incidents.length)} ${incidents.length === 1 ? "incident" : "incidents"}`;
  getElement("status").textContent = isFiltered ? `${formatNumber(visibleIncidents.length)} of ${total}` : total;
  getElement("clear-filters").hidden = !isFiltered;
  list.replaceChildren();
  getElement("results").scrollTop = 0;
  renderRows(1);
  const previousIndex = visibleIncidents.slice(0, PAGE_SIZE).indexOf(previous);
  selectIncident(narrowScreen.matches ? previousIndex : Math.max(previousIndex, 0));
}

function clearFilters() {
  hostFilter.value = "";
  selectedBehaviors.clear();
  applyFilters();
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = event.target === hostFilter;
  const usesArrows = event.target === document.body || event.target.matches(".row");
  const step = { j: 1, k: -1, ...(usesArrows && { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10 }) }[event.key];
  if (event.key === "Escape") clearFilters();
  else if (isTyping && ["Enter", "ArrowDown"].includes(event.key)) selectIncident(0, { scroll: true });
  else if (isTyping) return;
  else if (step) selectIncident(Math.max(0, Math.min(selectedIndex + step, visibleIncidents.length - 1)), { scroll: true });
  else if (event.key === "Home" && usesArrows) selectIncident(0, { scroll: true });
  else if (event.key === "/") hostFilter.select();
  else if (event.key === "c") copyRule();
  else return;
  event.preventDefault();
}

for (const behavior of new Set(incidents.map((incident) => incident.behavior))) {
  const onclick = () => {
    if (!selectedBehaviors.delete(behavior)) selectedBehaviors.add(behavior);
    applyFilters();
  };
  const button = createElement("button", { type: "button", value: behavior, onclick }, formatName(behavior), createSpan(""));
  getElement("behavior-filter").append(button);
}
const times = incidents.flatMap((incident) => [incident.first_seen, incident.last_seen]).filter(Number.isFinite);
if (times.length) {
  const [first, last] = [Math.min, Math.max].map((pick) => formatTime(times.reduce((a, b) => pick(a, b))).slice(0, 16));
  Object.assign(getElement("period"), { hidden: false, textContent: `Active ${first} to ${last} UTC` });
}
hostFilter.oninput = applyFilters;
getElement("clear-filters").onclick = clearFilters;
getElement("show-more").onclick = () => selectIncident(list.children.length, { scroll: true });
narrowScreen.onchange = () => selectIncident(Math.max(selectedIndex, 0));
document.onkeydown = handleKey;
applyFilters();
