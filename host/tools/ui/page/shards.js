// The shard map: a strip of all shards for each server.

import { byId, div, element, show, span } from "./dom.js";
import { bytes, percent } from "./format.js";

/** For which a shard that has changed hands stands out. A small one moves between two looks. */
const NEW_MS = 4000;
/** Beyond this many cells, a server's strip has only the shards that it holds. */
const MOST_CELLS = 4096;
const LEGEND = {
  owned: "owned",
  backup: "backup",
  arriving: "being copied",
  "owned new": "just moved",
};

let last = [];
const changed = new Map();

function roleOf(server, shard) {
  if (!shard) return "";
  if (shard.copies[0] === server) return "owned";
  if (shard.copies.includes(server)) return "backup";
  return shard.moving_to === server ? "arriving" : "";
}

function strip({ id, shards: held }, map, isCrowded) {
  const cell = (shard, number) => {
    const [role, key] = [roleOf(id, shard), `${id} ${number}`];
    if (last.length > 0 && role !== roleOf(id, last[number])) changed.set(key, Date.now());
    const isNew = role && Date.now() - changed.get(key) < NEW_MS;
    const attributes = { class: isNew ? `${role} new` : role, title: `shard ${number}` };
    return (role || !isCrowded) && element("i", attributes);
  };
  const about =
    held &&
    `, ${held.owned} owned, ${bytes(held.used_bytes)} of ${bytes(held.limit_bytes)}, load ${percent(held.load)}`;
  return [element("h3", {}, `servers/${id}`, span("faint", about)), div("cells", map.map(cell))];
}

export function showShards({ shards, groups, supervised, state, activity }) {
  const { map = [], copied = 0, to_copy: left = 0, short_of_copies: short = 0 } = shards ?? {};
  const news = [
    map.length > 0 && !supervised && "as they were at the end",
    left > 0 && `copied ${copied} of ${copied + left}`,
    short > 0 && `${short} short of copies`,
  ];
  show(byId("moves"), span(supervised ? "busy" : "", news.filter(Boolean).join("; ")));
  if (shards) {
    const servers = groups.servers.instances;
    const strips = servers.map((it) => strip(it, map, servers.length * map.length > MOST_CELLS));
    const key = ([style, words]) => span("cells faint", element("i", { class: style }), words);
    show(byId("shards"), div("map", strips), div("legend", Object.entries(LEGEND).map(key)));
  } else {
    let why = "The servers have stopped.";
    if (groups.servers?.instances.some((it) => it.state === "running")) {
      why = "Without a master, it is not known which server has which shards.";
    }
    if (activity || (supervised && state === "starting"))
      why = "No server has shards at the moment.";
    show(byId("shards"), span("faint", groups.servers ? why : "This job has no servers."));
  }
  last = map;
}
