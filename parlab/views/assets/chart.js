// The browser's half of canvas.Chart.
const PADDING = 6; // what plotly keeps free round the text in a bar that is wider than this
const SLACK = 0.1; // in pixels; a doubtful label is left to plotly
const ruler = new OffscreenCanvas(1, 1).getContext("2d");

// plotly.py writes an array of floats as a list, or from version 6 as bytes.
function floats(array) {
  if (Array.isArray(array)) return array;
  if (array?.dtype !== "f8") return null;
  return new Float64Array(Uint8Array.from(atob(array.bdata), (letter) => letter.charCodeAt(0)).buffer);
}

// plotly draws and measures every bar's label, and only then hides those that do not fit. On a large Gantt chart
// that is half of a redraw. So it is given only the labels that may fit, and more after a zoom.
// Returns, for each trace with such labels, its place, all of its labels, and the lengths of its bars.
function labelledBars(data, layout) {
  if (layout.uniformtext?.mode !== "hide" || !layout.xaxis?.range || layout.xaxis.type === "log") return [];
  return data.flatMap((trace, place) => {
    const inside = trace.orientation === "h" && trace.textposition === "inside" && trace.textangle === 0;
    const mayHide = inside && !trace.xaxis && trace.constraintext !== "none" && Array.isArray(trace.text);
    const lengths = mayHide && floats(trace.x);
    return lengths ? [{ place, labels: trace.text, lengths }] : [];
  });
}

// `width` is that of the plot between its axes.
function thatMayFit({ labels, lengths }, layout, width) {
  const [start, end] = layout.xaxis.range;
  const family = layout.font?.family ?? layout.template?.layout?.font?.family;
  ruler.font = `${layout.uniformtext.minsize}px ${family}`;
  return labels.map((label, at) => {
    if (!label || /[<&]/.test(label)) return label; // only plotly can measure markup
    const bar = Math.abs((lengths[at] * width) / (end - start));
    const room = bar > PADDING + SLACK ? bar - PADDING : bar;
    return ruler.measureText(label).width <= room + SLACK ? label : "";
  });
}

async function render({ model, el }) {
  const carrier = await model.widget_manager.get_model(model.get("carrier_id"));
  const area = el.appendChild(document.createElement("div"));
  el.classList.add("parlab-chart");

  let labelled = [];
  const plotWidth = () => area.querySelector(".nsewdrag")?.width.baseVal.value ?? area.offsetWidth;

  function load({ script }) {
    if (!window.Plotly) new Function("define", "module", script)();
    draw();
  }

  async function draw() {
    if (!window.Plotly) return carrier.send({ want: "script" });
    const { data, layout } = JSON.parse(carrier.get("value"));
    area.style.height = `${layout.height ?? 400}px`;
    labelled = labelledBars(data, layout);
    for (const bars of labelled) data[bars.place].text = thatMayFit(bars, layout, plotWidth());
    await Plotly.react(area, data, layout, model.get("options"));
    relabel(); // the margins may have moved
    area.removeAllListeners("plotly_relayout");
    area.on("plotly_relayout", relabel);
    area.removeAllListeners("plotly_click");
    area.on("plotly_click", ({ points }) => carrier.send({ clicked: points[0].customdata ?? null }));
  }

  function relabel() {
    const text = labelled.map((bars) => thatMayFit(bars, area.layout, plotWidth()));
    const places = labelled.map(({ place }) => place);
    if (places.some((place, at) => `${area.data[place].text}` !== `${text[at]}`)) Plotly.restyle(area, { text }, places);
  }

  // The height is the figure's own, and `draw` has already followed it.
  const watcher = new ResizeObserver(() => {
    const drawn = area.querySelector(".main-svg")?.width.baseVal.value;
    if (drawn && area.offsetWidth && Math.abs(drawn - area.offsetWidth) >= 1) Plotly.Plots.resize(area);
  });
  watcher.observe(area);
  const listeners = { "change:value": draw, "msg:custom": load };
  carrier.on(listeners);
  draw();

  return () => {
    carrier.off(listeners);
    watcher.disconnect();
    window.Plotly?.purge(area);
  };
}

export default { render };
