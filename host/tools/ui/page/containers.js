// Containers by node, the log of one, and scaling.

import { get, post } from "./api.js";
import { byId, div, element, offer, show, span } from "./dom.js";
import { bytes, clock, count } from "./format.js";
import { onSubmit } from "./forms.js";

const form = byId("scale");
let groups = {};
/** The container whose log is shown, as GROUP/ID. */
let chosen = null;

function containers(status) {
  const { master, supervised, state } = status;
  const own = {
    ...master,
    name: "master/0",
    state: supervised ? "running" : "stopped",
    ready: true,
  };
  const others = Object.entries(status.groups).flatMap(([group, { instances }]) =>
    instances.map((it) => ({ ...it, name: `${group}/${it.id}` })),
  );
  if (state === "completed") own.state = state;
  return [{ ...own, restarts: master.epoch - 1 }, ...others];
}

function row(it) {
  const { memory_bytes: used, memory_limit_bytes: limit } = it;
  const state = it.state === "running" && !it.ready ? "starting" : it.state;
  const memory = used && [
    limit && element("progress", { value: used, max: limit }),
    span("", bytes(used), limit && ` of ${bytes(limit)}`),
  ];
  const notes = [
    it.restarts > 0 && count(it.restarts, "restart"),
    state !== "completed" && it.exit,
    it.pending?.reason,
  ].filter(Boolean);
  return element(
    "button",
    {
      class: "row",
      type: "button",
      title: "Show its log",
      "data-container": it.name,
      "aria-pressed": it.name === chosen,
    },
    span("", it.name),
    span(state, state),
    span("memory", memory),
    notes.length > 0 && span("note faint", notes.join("; ")),
  );
}

export function showContainers(status) {
  const all = containers(status);
  chosen ??= (all.find((it) => !/^(master|servers)\//.test(it.name)) ?? all[0]).name;
  const nodes = [...Map.groupBy(all, (it) => it.node)].map(([name, own]) => {
    const rack = status.nodes.find((it) => it.name === name)?.rack;
    const title = element(
      "h3",
      {},
      name ? `Node ${name}` : "On no node",
      span("faint", rack && rack !== name && `, rack ${rack}`),
    );
    return [title, own.map(row)];
  });
  show(byId("nodes"), nodes);

  const before = chosenSize();
  groups = status.groups;
  offer(form.elements.group, Object.keys(groups));
  if (chosenSize() !== before) fillInSize();
}

export async function showLog() {
  const [asked, log] = [chosen, byId("log")];
  const [group, instance] = asked.split("/");
  const lines = await get("page/log", { group, instance });
  if (asked !== chosen) return;
  // It is laid out from its end, where `scrollTop` is 0. While it is read further up, it stands still.
  if (byId("logged").textContent !== asked) log.scrollTop = 0;
  byId("held").hidden = log.scrollTop > -2;
  if (!byId("held").hidden) return;
  show(byId("logged"), asked);
  const rows = lines.map(({ time, text }) =>
    div("line", element("time", {}, clock(time)), span("", text)),
  );
  show(log, div("", rows.length > 0 ? rows : span("faint", "It has written nothing.")));
}

const chosenSize = () => groups[form.elements.group.value]?.expected;

function fillInSize() {
  form.elements.instances.value = chosenSize() ?? "";
}

byId("nodes").addEventListener("click", ({ target }) => {
  const clicked = target.closest(".row");
  if (!clicked) return;
  chosen = clicked.dataset.container;
  byId("log").scrollIntoView({ block: "nearest", behavior: "smooth" });
});
form.elements.group.addEventListener("change", fillInSize);
onSubmit(
  form,
  { done: "scale-finished", undone: "scale-rolled-back", subject: "group" },
  ({ group, instances }) =>
    post("api/scale", { group: group.value, instances: instances.valueAsNumber }),
);
