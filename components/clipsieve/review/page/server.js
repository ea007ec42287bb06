// Calls to the server. Addresses are relative, since the page's own holds the token.

export async function call(name, body = {}) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${name}`, request).catch(() => {
    throw new Error("The server does not answer. Start clipsieve review again, and open its new address.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** A `call` that gives null if a newer one has begun, so that a slow answer never replaces a later one. */
export function latest(name) {
  let newest = 0;
  return async (body) => {
    const number = ++newest;
    const answer = await call(name, body);
    return number === newest ? answer : null;
  };
}
