"use strict";

const profile = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

// Strings become text nodes, so a name from the user's model is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function cell(text, className = "") {
  return Object.assign(element("td", className, text), { title: text });
}

function scaled(value, units) {
  const [unit, size] = units.find(([, size]) => Math.abs(value) >= size) ?? units.at(-1);
  const amount = value / size;
  return `${amount >= 1000 ? Math.round(amount) : Number(amount.toPrecision(3))} ${unit}`.trim();
}

const timeText = (seconds) => scaled(seconds, [["s", 1], ["ms", 1e-3], ["µs", 1e-6], ["ns", 1e-9]]);
const bytesText = (bytes) => scaled(bytes, [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]]);
const shortCount = (count) => scaled(count, [["G", 1e9], ["M", 1e6], ["k", 1e3], ["", 1]]);
const countText = new Intl.NumberFormat("en-US", { maximumFractionDigits: 1 }).format;
const percentText = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const kernelName = (kernel) => kernel.ops.join(" ") || kernel.kind;

// A cleared context that draws in CSS pixels, sharply on any screen.
function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  return { context, width, height };
}

// Show `describe(x, y)`, if it gives any text, beside the pointer.
function explainOnHover(canvas, describe) {
  const tooltip = byId("tooltip");
  canvas.onmousemove = (event) => {
    tooltip.textContent = describe(event.offsetX, event.offsetY) ?? "";
    tooltip.hidden = !tooltip.textContent;
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${event.clientY + 16}px`;
  };
  canvas.onmouseleave = () => (tooltip.hidden = true);
}
