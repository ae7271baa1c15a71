// Times here are microseconds from the first call.
const LANES = ["calls", "streams", "kernels", "host calls"];
const GUTTER = 70, AXIS = 22, LANE_HEIGHT = 28;

function timelineEvents() {
  const lanes = LANES.map(() => []);
  for (const call of profile.timeline) {
    const program = profile.programs[call.program];
    const add = (lane, start, duration, name, detail, hue) => lanes[lane].push({ start, duration, name, detail, hue });
    add(0, ...call.span, program.name, "", 215);
    for (const [row, start, duration] of call.transfers) {
      const stream = program.measured.streams[row];
      add(1, start, duration, stream.name, stream.to_device ? "to the device" : "to the host", 160);
    }
    for (const [row, start, duration] of call.kernels) {
      const kernel = program.kernels[row];
      const repeats = kernel.measured_runs > 1 ? `\nthe mean of ${countText(kernel.measured_runs)} runs` : "";
      add(2, start, duration, kernelName(kernel), kernel.module + repeats, row % 2 ? 200 : 235);
    }
    for (const [start, duration] of laterTrips(call, program)) {
      add(2, start, duration, "later trips of a loop", "Their kernels are timed in total only.", null);
    }
    for (const [row, start, duration] of call.host_calls) {
      add(3, start, duration, kernelName(program.kernels[row]), program.kernels[row].module, 330);
    }
  }
  return lanes;
}

// The long gaps that follow a kernel which ran more than once.
function laterTrips(call, program) {
  const events = [...call.kernels].sort((a, b) => a[1] - b[1]), [callStart, callDuration] = call.span;
  return events.flatMap(([row, start, duration], index) => {
    const gap = (events[index + 1]?.[1] ?? callStart + callDuration) - start - duration;
    return program.kernels[row].measured_runs > 1 && gap > callDuration / 20 ? [[start + duration, gap]] : [];
  });
}

class Timeline {
  constructor() {
    this.canvas = byId("timeline");
    this.lanes = timelineEvents();
    this.canvas.addEventListener("wheel", (event) => this.zoom(event), { passive: false });
    this.canvas.onpointermove = (event) => event.buttons && this.view(this.start - event.movementX / this.scale, this.span);
    explainOnHover(this.canvas, (x, y) => this.describe(x, y));
    byId("previous-call").onclick = () => this.showCall(this.position - 1);
    byId("next-call").onclick = () => this.showCall(this.position + 1);
    byId("all-calls").onclick = () => this.view(0, largest(profile.timeline.map(({ span }) => span[0] + span[1])));
  }

  showProgram(number) {
    this.program = profile.programs[number];
    this.calls = profile.timeline.filter((call) => call.program === number);
    this.showCall(this.calls.length - 1); // the first is cold
  }

  showCall(position) {
    this.position = position;
    byId("previous-call").disabled = position <= 0;
    byId("next-call").disabled = position >= this.calls.length - 1;
    const { calls } = this.program.measured;
    byId("timeline-note").textContent = [
      `Call ${countText(position + 1)} of ${countText(calls)}.`,
      this.calls.length < calls ? `The timeline holds the first ${countText(this.calls.length)}; all other figures cover every call.` : "",
      this.program.kernels.some((kernel) => kernel.measured_runs > 1) ? "A kernel in a loop is drawn once, where it first ran, with its mean duration." : "",
      "Ctrl and the wheel zoom; dragging moves.",
    ].join(" ");
    this.view(...(this.calls[position]?.span ?? [0, 1]));
  }

  view(start, span) {
    this.start = start;
    this.span = Math.max(span, 0.01);
    this.draw();
  }

  timeAt(x) {
    return this.start + (x - GUTTER) / this.scale;
  }

  zoom(event) {
    if (!event.ctrlKey && !event.metaKey) return; // the plain wheel scrolls the page
    event.preventDefault();
    const anchor = this.timeAt(event.offsetX), factor = Math.exp(event.deltaY / 300);
    this.view(anchor - (anchor - this.start) * factor, this.span * factor);
  }

  describe(x, y) {
    const time = this.timeAt(x), events = this.lanes[Math.floor((y - AXIS) / LANE_HEIGHT)] ?? [];
    const within = (slack) => events.find((e) => e.start - slack <= time && time <= e.start + e.duration + slack);
    const event = x >= GUTTER && (within(0) ?? within(2 / this.scale));
    return event ? `${event.name}: ${timeText(event.duration / 1e6)}\n${event.detail}`.trim() : null;
  }

  draw() {
    const { context, width, height } = surface(this.canvas);
    this.scale = (width - GUTTER) / this.span;
    const rough = this.span / Math.max(2, width / 150), power = 10 ** Math.floor(Math.log10(rough));
    const tick = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough);
    for (let time = 0; time < this.span; time += tick) {
      context.fillStyle = colour("line");
      context.fillRect(GUTTER + time * this.scale, 0, 1, height);
      context.fillStyle = colour("faint");
      context.fillText(time ? `+${timeText(time / 1e6)}` : `at ${timeText(this.start / 1e6)}`, GUTTER + time * this.scale + 4, 9);
    }
    this.lanes.forEach((events, lane) => {
      const top = AXIS + lane * LANE_HEIGHT;
      context.fillStyle = colour("faint");
      context.fillText(LANES[lane], 0, top + LANE_HEIGHT / 2 - 2);
      this.drawLane(context, events, top, width);
    });
  }

  drawLane(context, events, top, width) {
    let lastPixel = -1;
    for (const event of events) {
      const left = Math.max(GUTTER, GUTTER + (event.start - this.start) * this.scale);
      const right = Math.min(width, GUTTER + (event.start + event.duration - this.start) * this.scale);
      if (right < left || (right - left < 1 && Math.floor(left) === lastPixel)) continue;
      lastPixel = Math.floor(left);
      context.fillStyle = event.hue === null ? "#8593ab" : `hsl(${event.hue} 62% 42%)`;
      context.fillRect(left, top, Math.max(1, right - left - 0.5), LANE_HEIGHT - 4);
      if (right - left < 30) continue;
      context.save();
      context.beginPath();
      context.rect(left, top, right - left - 3, LANE_HEIGHT);
      context.clip();
      context.fillStyle = "white";
      context.fillText(event.name, left + 4, top + LANE_HEIGHT / 2 - 2);
      context.restore();
    }
  }
}
