// The plugins with their parameters, time and faults, and swapping.

import { get, post } from "./api.js";
import { byId, div, element, offer, show, span } from "./dom.js";
import { count, duration } from "./format.js";
import { onSubmit } from "./forms.js";

const form = byId("swap");
const ROLES = ["optimizer", "placement", "handler"];
let bundled = null;

function describe({ key, plugin, digest, params }, status, events) {
  const { calls = 0, seconds = 0, faults = 0 } = status.plugin_usage[key] ?? {};
  const time = calls > 0 && ` in ${duration(seconds)}, ${duration(seconds / calls)} each`;
  const values = Object.entries(params).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const fault = events.findLast(
    (it) => it.kind === "plugin-fault" && `${it.role}s.${it.name}` === key,
  );
  return div(
    "plugin",
    div(
      "",
      span("", key),
      element("b", { title: digest }, plugin),
      span(
        "key",
        count(calls, "call"),
        time,
        ", ",
        span(faults ? "failed" : "", count(faults, "fault")),
      ),
    ),
    div("params faint", values.join("  ")),
    fault && div("params failed", `${fault.plugin}: ${fault.reason}`),
  );
}

export async function showPlugins(status, events) {
  const uses = ROLES.flatMap((role) =>
    Object.entries(status[`${role}s`]).map(([name, it]) => ({ ...it, key: `${role}s.${name}` })),
  );
  show(
    byId("plugins"),
    uses.map((it) => describe(it, status, events)),
  );
  offer(
    form.elements.use,
    uses.map((it) => it.key),
  );
  bundled ??= await get("page/bundled");
  const role = ROLES.find((it) => form.elements.use.value.startsWith(it));
  offer(byId("bundled"), bundled[role] ?? []);
  form.elements.shadow.disabled = role !== "optimizer";
}

/** KEY=VALUE pairs, between spaces or on lines of their own. */
function pairs(text) {
  const all = text
    .trim()
    .split(/,?\s+(?=[\w.-]+=)/)
    .filter(Boolean);
  return all.map((pair) => {
    const [, key, value] = pair.match(/^([^=]+)=(.*)$/s) ?? [];
    if (!key) throw new Error(`“${pair}” is not KEY=VALUE, such as lr=0.01`);
    return [key.trim(), value.trim()];
  });
}

// Enter is also how one picks from the list, which must not swap with the default values.
form.elements.plugin.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  form.elements.params.focus();
});

onSubmit(
  form,
  { done: "plugin-swapped", undone: "plugin-rolled-back", subject: "use" },
  ({ use, plugin, params, shadow }, button) =>
    post("api/swap", {
      name: use.value,
      plugin: plugin.value.trim(),
      params: Object.fromEntries(pairs(params.value)),
      shadow: button === shadow,
    }),
);
