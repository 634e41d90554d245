// What has happened in the job.

import { get } from "./api.js";
import { byId, element, show, span } from "./dom.js";
import { clock } from "./format.js";
import { reviseResults } from "./forms.js";

const MOST_KEPT = 10_000;
const MOST_LISTED = 200;

let events = [];
/** Counts the runs of the job that this page has seen. */
let run = 0;

/** Returns them, oldest first. */
export async function showEvents() {
  // The last is asked for again. If it has changed, the job was run anew.
  const last = events.at(-1);
  const fetched = await get("api/events", last?.number ? { after: last.number - 1 } : {});
  const goesOn = last?.number && fetched[0]?.time === last.time;
  if (last?.number && !goesOn) run += 1;
  if (goesOn) events = events.concat(fetched.slice(1)).slice(-MOST_KEPT);
  else events = last?.number ? await get("api/events") : fetched;

  const item = ({ time, text, trouble }) =>
    element(
      "li",
      {},
      element("time", { title: time }, clock(time)),
      span(trouble ? "trouble" : "", text),
    );
  show(byId("events"), events.slice(-MOST_LISTED).reverse().map(item));
  reviseResults(events, run);
  return events;
}
