// Requests to `sateen ui`.

/** A read that takes longer is given up, and made again. */
const READ_LIMIT_MS = 30_000;

// The token leaves the address bar, and so the history. It stays with this tab and this port.
const given = new URLSearchParams(location.search).get("token");
if (given) {
  sessionStorage.setItem("token", given);
  history.replaceState(null, "", location.pathname);
}

async function request(path, options) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const answer = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("`sateen ui` does not answer. Does it still run?");
  });
  if (answer.status === 401) {
    throw new Error("Open the address that `sateen ui` has printed, with its token.");
  }
  const body = await answer.json();
  if (!answer.ok) throw new Error(body.error);
  return body;
}

export function get(path, query = {}) {
  const signal = AbortSignal.timeout(READ_LIMIT_MS);
  return request(`${path}?${new URLSearchParams(query)}`, { signal });
}

export function post(path, body) {
  return request(path, { method: "POST", body: JSON.stringify(body) });
}
