// What comes of a form's command, for as long as that is true.

const WAIT = "Under way… Wait for this command to end, and then send the next.";

/** Each form's output, the kinds of event that concern it, and the last event before its command. */
const forms = [];
let latest = { run: 0, number: 0 };

const subjectOf = ({ group, role = "optimizer", name }) => group ?? `${role}s.${name}`;

function tell(output, style, text) {
  output.className = style;
  output.textContent = text;
}

/** Has a form call `send`, one command at a time. Its command leaves the event `done`, and `undone` takes it back.
 * The field `subject` names the group or the plugin's use that it is about. */
export function onSubmit(form, { done, undone, subject }, send) {
  const own = { output: form.querySelector("output"), done, undone, since: latest };
  forms.push(own);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (own.output.className === "busy") return tell(own.output, "busy", WAIT);
    own.since = latest;
    own.about = form.elements[subject].value;
    tell(own.output, "busy", "Under way…");
    const end = (style, text) => {
      const dropped = own.output.textContent === WAIT ? "\nThe second command was not sent." : "";
      tell(own.output, style, text + dropped);
    };
    try {
      end("done", (await send(form.elements, event.submitter)).result);
    } catch (error) {
      end("failed", error.message);
    }
  });
}

/** Replaces each result that a later event or another run has outdated. */
export function reviseResults(events, run) {
  latest = { run, number: events.at(-1)?.number ?? 0 };
  for (const { output, done, undone, since, about } of forms) {
    if (output.className === "busy") continue;
    const later = events.filter((it) => it.number > since.number && subjectOf(it) === about);
    const last = later.findLast((it) => [done, undone].includes(it.kind));
    if (since.run !== run || later.filter((it) => it.kind === done).length > 1)
      tell(output, "", "");
    else if (output.className === "done" && last?.kind === undone)
      tell(output, "failed", last.text);
  }
}
