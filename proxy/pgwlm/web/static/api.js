// The JSON API. The token is kept for this tab alone, and sent only in a header.

const KEY = "pgwlm-token";
const PATIENCE_MS = 10_000;
const LONG_PATIENCE_MS = 65_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(KEY) !== null;
export const forgetToken = () => sessionStorage.removeItem(KEY);

// Takes the token, or the whole link that holds it.
export function keepToken(text) {
  sessionStorage.setItem(KEY, text.trim().split("#token=").at(-1));
}

export function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  keepToken(location.hash);
  history.replaceState(null, "", location.pathname);
}

async function call(path, options, patience) {
  const headers = {};
  if (hasToken()) {
    // A header is bytes, one to a character.
    const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY));
    headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  let response, answer;
  try {
    response = await fetch(`api/${path}`, { ...options, headers, signal: AbortSignal.timeout(patience) });
    answer = await response.json(); // a reverse proxy's own error page is no JSON
  } catch {
    const doubt = options.method ? ", so this may or may not have been done" : "";
    throw new Error(`pgwlm does not answer${doubt}.`);
  }
  if (!response.ok) throw new Refusal(response.status, answer.error);
  return answer;
}

export const get = (path) => call(path, {}, PATIENCE_MS);
export const lookBack = (path) => call(path, {}, LONG_PATIENCE_MS);
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) }, PATIENCE_MS);
