function figure(value, caption, mood = "") {
  return element("div", `figure ${mood}`, element("b", "", value), element("span", "aside", caption));
}

function showBars(id, rows, format) {
  const longest = largest(rows.map(([, value]) => value)) || 1;
  const cells = rows.flatMap(([name, value]) => {
    const bar = element("div", "bar");
    bar.style.width = `${(100 * value) / longest}%`;
    return [element("span", "aside", name), bar, element("span", "number", format(value))];
  });
  byId(id).replaceChildren(...cells);
}

function showMeasured({ measured, kernels }) {
  const latency = measured.latency_seconds;
  const flops = kernels.reduce((sum, kernel) => sum + kernel.flops * kernel.measured_runs, 0) * measured.calls;
  const share = flops / measured.seconds / profile.machine.measured_peak_flops;
  byId("measured-figures").replaceChildren(
    figure(timeText(latency.p50), "a call, median"),
    figure(countText(measured.calls), measured.calls === 1 ? "call" : "calls"),
    figure(share > 0 && isFinite(share) ? percentText(share) : "–", "of the CPU's peak"),
    figure(countText(measured.host_calls), "ops left to the host", measured.host_calls ? "bad" : ""),
  );
  const names = { min: "fastest call", p50: "50th percentile", p90: "90th percentile", p99: "99th percentile", max: "slowest call" };
  showBars("latency", Object.entries(names).map(([key, name]) => [name, latency[key]]), timeText);
  byId("streams").replaceChildren(
    ...measured.streams.map(({ name, to_device, transfers, bytes }) =>
      element(
        "tr", "", cell(name), cell(to_device ? "to the device" : "to the host"),
        cell(`${countText(transfers)} transfers`, "number measured"), cell(bytesText(bytes), "number measured"),
      ),
    ),
  );
}

function showEstimated({ estimate, why_no_estimate }) {
  byId("remarks").textContent = estimate ? estimate.remarks.join(" ") : `There is no estimate. ${why_no_estimate}`;
  byId("target").textContent = "IPU";
  byId("estimated-figures").replaceChildren();
  byId("cycles").replaceChildren();
  if (!estimate) return;
  const replicas = estimate.replicas > 1 ? `, ${estimate.replicas} replicas` : "";
  byId("target").textContent = `${estimate.chips.length} × ${estimate.target.toUpperCase()} IPU${replicas}`;
  const mood = { fits: "good", "does not fit": "bad" }[estimate.verdict];
  byId("estimated-figures").append(
    figure(estimate.verdict, `${bytesText(estimate.max_tile_bytes)} of ${bytesText(estimate.tile_limit_bytes)} a tile`, mood),
    figure(timeText(estimate.seconds), "a call, on the chip"),
    figure(shortCount(estimate.cycles), "cycles"),
    figure(bytesText(estimate.total_bytes), "memory in all"),
  );
  const cycle = estimate.cycles ? estimate.seconds / estimate.cycles : 0;
  const parts = [
    ["compute", estimate.compute_cycles * cycle],
    ["exchange", estimate.exchange_cycles * cycle],
    ["sync", (estimate.sync_cycles - estimate.bubble_cycles) * cycle],
    ...(estimate.bubble_cycles ? [["pipeline bubble", estimate.bubble_cycles * cycle]] : []),
    ["host I/O, apart", estimate.host_io_seconds],
  ];
  showBars("cycles", parts, timeText);
}

function start() {
  const { machine, programs } = profile;
  const versions = Object.entries(machine.versions).map((pair) => pair.join(" "));
  byId("machine").textContent = [
    machine.cpu, `${machine.vector_bits}-bit vectors`, `${machine.threads} ${machine.threads === 1 ? "thread" : "threads"}`,
    `peak ${Math.round(machine.measured_peak_flops / 1e9)} GFLOP/s`, ...versions,
  ].join(" · ");
  const chooser = byId("program");
  chooser.hidden = programs.length < 2;
  byId("empty").hidden = programs.length > 0;
  if (!programs.length) return;

  document.querySelector("main").hidden = false;
  const timeline = new Timeline(), table = new KernelTable(), times = programs.map(({ measured }) => measured.seconds);
  programs.forEach((program, index) => chooser.append(element("option", "", `${program.name}: ${timeText(times[index])} in all`)));
  chooser.selectedIndex = Math.max(0, times.indexOf(largest(times)));
  chooser.onchange = () => {
    const program = programs[chooser.selectedIndex];
    showMeasured(program);
    showEstimated(program);
    table.showProgram(program);
    showMemory(program.estimate);
    timeline.showProgram(chooser.selectedIndex);
  };
  chooser.onchange();
  window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => {
    timeline.draw();
    showMemory(programs[chooser.selectedIndex].estimate);
  };
}

start();
