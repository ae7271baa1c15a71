// Only a page of rows is in the document at a time, so sorting ten thousand kernels is as quick as sorting ten.
const PAGE_ROWS = 100;

const COLUMNS = [
  { title: "#", value: (k) => k.position, text: countText, ascends: true },
  { title: "Kind", value: (k) => k.kind },
  { title: "Ops", value: kernelName },
  { title: "Module", value: (k) => k.module },
  { title: "Runs", origin: "measured", value: (k) => k.measured_runs, text: countText },
  { title: "Time", origin: "measured", value: (k) => k.measured_seconds, text: timeText },
  { title: "Of the call", origin: "measured", value: (k) => k.shareOfCall, text: percentText },
  { title: "Of CPU peak", origin: "measured", value: (k) => k.measured_share_of_peak, text: percentText },
  { title: "Bytes/s", origin: "measured", value: (k) => k.bytesPerSecond, text: bytesText },
  { title: "IPU cycles", origin: "estimated", value: (k) => k.estimated_cycles, text: countText },
];

const columnClass = (column) => `${column.text ? "number" : ""} ${column.origin ?? ""}`;

class KernelTable {
  constructor() {
    this.column = COLUMNS.find((column) => column.title === "Time");
    this.descending = true;
    this.headings = COLUMNS.map((column) => {
      const button = element("button", "", column.title);
      const heading = element("th", columnClass(column), element("small", "", column.origin ?? ""), button);
      heading.onclick = () => this.sortBy(column);
      return heading;
    });
    byId("kernels").tHead.rows[0].append(...this.headings);
    byId("filter").oninput = () => this.draw(PAGE_ROWS);
    byId("more").onclick = () => this.draw(this.shown * 2);
  }

  showProgram({ kernels, measured }) {
    this.kernels = kernels.map((kernel, index) => ({
      ...kernel,
      position: index + 1,
      shareOfCall: measured.seconds ? (kernel.measured_seconds * measured.calls) / measured.seconds : null,
      bytesPerSecond: kernel.bytes && kernel.measured_seconds ? (kernel.bytes * kernel.measured_runs) / kernel.measured_seconds : null,
      words: `${kernel.kind} ${kernelName(kernel)} ${kernel.module}`.toLowerCase(),
    }));
    this.draw(PAGE_ROWS);
  }

  sortBy(column) {
    this.descending = column === this.column ? !this.descending : Boolean(column.text) && !column.ascends;
    this.column = column;
    this.draw(PAGE_ROWS);
  }

  draw(shown) {
    this.shown = shown;
    const wanted = byId("filter").value.toLowerCase(), { value, text } = this.column;
    const compare = text ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    const rows = this.kernels.filter((kernel) => kernel.words.includes(wanted));
    // Rows without a figure come last, in either direction.
    rows.sort((a, b) => (value(a) === null) - (value(b) === null) || compare(value(a), value(b)) * (this.descending ? -1 : 1));

    this.headings.forEach((heading, index) => {
      const direction = this.descending ? "descending" : "ascending";
      heading.setAttribute("aria-sort", COLUMNS[index] === this.column ? direction : "none");
    });
    byId("kernels").tBodies[0].replaceChildren(...rows.slice(0, shown).map(kernelRow));
    byId("more").hidden = rows.length <= shown;
    const seconds = rows.reduce((sum, kernel) => sum + kernel.measured_seconds, 0);
    byId("kernel-count").textContent = this.kernels.length
      ? `Showing ${countText(Math.min(shown, rows.length))} of ${countText(rows.length)} kernels, which take ${timeText(seconds)} in all.`
      : "No kernel was timed.";
  }
}

function kernelRow(kernel) {
  const cells = COLUMNS.map((column) => {
    const value = column.value(kernel);
    return cell(value === null ? "–" : (column.text ?? String)(value), columnClass(column));
  });
  return element("tr", "", ...cells);
}
