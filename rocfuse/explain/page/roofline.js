// The roofline: each kernel's modelled rate against its arithmetic for each byte, on log axes.

const PLOT = { width: 900, height: 580, left: 70, right: 20, top: 20, bottom: 50 };

/** From values to pixels, over the whole powers of ten that hold `values`. */
function logAxis(values, start, end) {
  const low = Math.floor(least(values, Math.log10) - 0.05);
  const high = Math.ceil(greatest(values, Math.log10) + 0.05);
  const at = (value) => start + ((Math.log10(value) - low) / (high - low)) * (end - start);
  const ticks = Array.from({ length: high - low + 1 }, (_, n) => Number(`1e${low + n}`));
  return { at, ticks, low: ticks[0], high: ticks.at(-1) };
}

function roofline() {
  const points = [...kernels.values()]
    .map((kernel) => ({ kernel, launch: kernel.launches[0] }))
    .filter(({ launch }) => launch?.flops && launch.bytes)
    .map(({ kernel, launch }) => ({
      kernel,
      intensity: launch.flops / launch.bytes,
      tflops: launch.flops / launch.modelled_us / 1e6,
      share: modelledTime(kernel.launches) / modelledTime(launches),
    }));
  const peaks = [["vector", product.vector_tflops]].concat(
    Object.entries(product.matrix_tflops_by_dtype)
      .filter(([, rate]) => rate !== product.vector_tflops)
      .map(([dtype, rate]) => [`matrix ${dtype}`, rate]),
  );
  const slopes = [
    ["memory", product.memory_gb_per_s / 1e3],
    ["cache", product.cache_gb_per_s / 1e3],
  ];
  const peak = greatest(peaks, ([, rate]) => rate);

  const [left, right] = [PLOT.left, PLOT.width - PLOT.right];
  const [top, bottom] = [PLOT.top, PLOT.height - PLOT.bottom];
  const x = logAxis(
    [0.5, (4 * peak) / slopes[0][1], ...points.map((p) => p.intensity)],
    left,
    right,
  );
  const y = logAxis([x.low * slopes[0][1], peak, ...points.map((p) => p.tflops)], bottom, top);
  const line = (kind, x1, y1, x2, y2) =>
    svg("line", { class: kind, x1: x.at(x1), y1: y.at(y1), x2: x.at(x2), y2: y.at(y2) });
  const label = (text, anchor, atX, atY, degrees = 0) =>
    svg(
      "text",
      { "text-anchor": anchor, transform: `translate(${atX} ${atY}) rotate(${degrees})` },
      text,
    );
  const incline = (Math.atan2(y.at(10) - y.at(1), x.at(10) - x.at(1)) * 180) / Math.PI;

  const dot = ({ kernel, intensity, tflops, share }) =>
    svg(
      "circle",
      {
        cx: x.at(intensity),
        cy: y.at(tflops),
        r: 4 + 16 * Math.sqrt(share),
        hue: kernel.hue,
        onclick: () => select(kernel),
      },
      svg("title", {}, `${kernel.name}: ${tflops.toPrecision(3)} TFLOP/s modelled`),
    );
  const plot = svg(
    "svg",
    { id: "plot", viewBox: `0 0 ${PLOT.width} ${PLOT.height}` },
    x.ticks.map((t) => [
      line("grid", t, y.low, t, y.high),
      label(`${t}`, "middle", x.at(t), bottom + 18),
    ]),
    y.ticks.map((t) => [
      line("grid", x.low, t, x.high, t),
      label(`${t}`, "end", left - 8, y.at(t) + 4),
    ]),
    slopes.map(([name, rate]) => [
      line(`roof ${name}`, x.low, x.low * rate, peak / rate, peak),
      label(
        `${name}, ${+rate.toFixed(2)} TB/s`,
        "start",
        x.at(1.3 * x.low),
        y.at(1.3 * x.low * rate) - 6,
        incline,
      ),
    ]),
    peaks.map(([name, rate]) => [
      line("roof", Math.max(rate / slopes[1][1], x.low), rate, x.high, rate),
      label(`${name}, ${+rate.toFixed(1)} TFLOP/s`, "end", right - 6, y.at(rate) - 6),
    ]),
    points.sort((a, b) => b.share - a.share).map(dot),
    label("flops for each byte moved", "middle", (left + right) / 2, PLOT.height - 8),
    label("modelled TFLOP/s", "middle", 14, (top + bottom) / 2, -90),
  );
  const unplotted = kernels.size - points.length;
  return html(
    "figure",
    {},
    plot,
    html(
      "figcaption",
      { class: "note" },
      `Modelled for ${product.name}. Each dot is a kernel, larger for a larger share of the time. `,
      "The cost of a launch is what keeps a small kernel under its roof. ",
      unplotted ? `Kernels that do no arithmetic are left out: ${unplotted}.` : null,
    ),
  );
}
