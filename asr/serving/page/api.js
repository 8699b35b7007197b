// The page's requests to the server.

const HEALTH_TIMEOUT_MS = 5000;
const LOST = "The connection to the server was lost.";

let key = sessionStorage.getItem("key") ?? "";

/** A failure whose message is fit to show. `status` is HTTP's, or 0 if the server gave none. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const cancelled = () => new Failure("Cancelled.", 499);

/** It is kept until the tab closes, and never goes in an address. */
export function setKey(text) {
  key = text.trim();
  sessionStorage.setItem("key", key);
}

/** The server's status, or "unreachable". */
export async function health() {
  try {
    const response = await fetch("health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) });
    const body = await response.json();
    return body.status ?? body.error.code;
  } catch {
    return "unreachable";
  }
}

export async function model() {
  return (await request("v1/models", { signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) })).data[0];
}

export function transcribe(file, signal) {
  const body = new FormData();
  body.append("file", file);
  body.append("response_format", "verbose_json");
  body.append("timestamp_granularities[]", "word");
  return request("v1/audio/transcriptions", { method: "POST", body, signal });
}

async function request(path, options) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw options.signal.reason?.name === "AbortError" ? cancelled() : new Failure(LOST);
  }
  const body = await response.json().catch(() => null);
  if (!response.ok || !body) {
    throw new Failure(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
  }
  return body;
}

/** Live transcription. `onText` gets each partial and final message, and `done` settles when the stream ends. */
export class Stream {
  #socket;
  #unsent = [];

  constructor(sampleRate, onText) {
    const address = new URL(`v1/stream?sample_rate=${sampleRate}`, location.href);
    address.protocol = address.protocol.replace("http", "ws");
    const hex = Array.from(new TextEncoder().encode(key), (byte) => byte.toString(16).padStart(2, "0")).join("");
    this.#socket = new WebSocket(address, key ? ["keel", `key.${hex}`] : ["keel"]);
    this.#socket.onopen = () => this.#unsent.splice(0).forEach((data) => this.#socket.send(data));
    this.done = new Promise((resolve, reject) => {
      this.#socket.onmessage = (event) => {
        const message = JSON.parse(event.data);
        if (message.type === "done") resolve();
        else if (message.type === "error") reject(new Failure(message.error.message, message.status));
        else if (message.type !== "ready") onText(message);
      };
      this.#socket.onclose = () => reject(new Failure(LOST));
      this.abort = () => {
        this.#socket.close();
        reject(cancelled());
      };
    });
  }

  send(data) {
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#unsent.push(data);
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(data);
  }

  end() {
    this.send(JSON.stringify({ type: "end" }));
  }
}
