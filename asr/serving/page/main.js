// The page: it watches the server's health, and takes a file or the microphone to a transcript.

import * as api from "./api.js";
import { Microphone } from "./microphone.js";
import { Transcript } from "./transcript.js";

const POLL_MS = 1500;
const STATUSES = {
  warming_up: "The server is warming up…",
  stopping: "The server is stopping.",
  busy: "The server is busy.",
  locked: "Waiting for the API key.",
  unreachable: "Can't reach the server. Retrying…",
};

const $ = (id) => document.getElementById(id);
const transcript = new Transcript($("words"), $("partial"), $("player"));

let status = "";
let model = null; // As /v1/models describes it, while the server is ready.
let work = null; // While a transcript is under way: its `cancel`, and while recording its `stop`.
let failedFile = null; // What "Try again" sends.

function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text; // Else a screen reader would repeat it.
}

function render() {
  const canStart = model !== null && work === null;
  setText("status", model ? `Ready: ${model.id}` : (STATUSES[status] ?? "Connecting…"));
  $("status").dataset.state = status;
  $("key-form").hidden = status !== "locked";
  $("choose").disabled = !canStart;
  $("record").disabled = !canStart && !work?.stop;
  $("record").classList.toggle("recording", Boolean(work?.stop));
  setText("record", work?.stop ? "Stop" : "Record");
  $("level").hidden = !work?.stop;
  $("retry").hidden = failedFile === null;
  $("retry").disabled = !canStart;
  $("cancel").hidden = !work?.cancel;
  $("copy").hidden = work !== null || !transcript.text || !navigator.clipboard;
  if (model) {
    const how = model.streams ? "Text appears as you speak." : "This model doesn't stream, so text comes when you stop.";
    setText("abilities", `${how} Files up to ${model.limits.max_upload_mb} MB and ${clock(model.limits.max_seconds)}.`);
  }
}

function clock(seconds) {
  const whole = Math.floor(seconds);
  return [whole >= 60 && `${Math.floor(whole / 60)} min`, (whole % 60 || !whole) && `${whole % 60} s`]
    .filter(Boolean)
    .join(" ");
}

/** Shows a problem, or with no message clears it. With a `file`, it offers to send that again. */
function complain(message = "", file = null) {
  failedFile = file;
  $("problem").hidden = !message;
  setText("problem-text", message);
  render();
}

async function checkServer() {
  let latest = await api.health();
  if (latest === "ready" && !model) {
    try {
      model = await api.model(); // A server that comes back may have another model, or another key.
    } catch (failure) {
      latest = failure.status === 401 ? "locked" : "unreachable";
    }
  }
  status = latest;
  if (status !== "ready") model = null;
  render();
}

async function watchServer() {
  await checkServer();
  setTimeout(watchServer, POLL_MS);
}

function begin(name, activity) {
  transcript.clear();
  $("result").hidden = false;
  setText("name", name);
  setText("activity", activity);
  complain();
}

/** Ends the work, with whatever text there is. A `failure` that may pass leaves the file to be sent again. */
async function conclude(file, failure = null) {
  let note = failure ? "" : "No speech was heard.";
  if (transcript.text || !failure) {
    const playable = await transcript.attach(file);
    if (transcript.text) note = playable ? "Click a word to hear it." : "This browser can't play the file.";
  }
  work = null;
  setText("activity", note);
  $("result").hidden = failure !== null && !transcript.text;
  if (failure) {
    const mayPass = failure.status !== 400 && failure.status !== 413;
    if (failure.status === 401 || failure.status === 0) model = null;
    complain(`${file.name}: ${failure.message}`, mayPass ? file : null);
  }
  render();
}

async function upload(file) {
  const controller = new AbortController();
  const mostMegabytes = model?.limits.max_upload_mb ?? Infinity;
  work = { cancel: () => controller.abort() };
  begin(file.name, "Transcribing…");
  try {
    if (file.size > mostMegabytes * 1e6) throw new api.Failure(`It is over the limit of ${mostMegabytes} MB.`, 413);
    transcript.add(await api.transcribe(file, controller.signal));
  } catch (failure) {
    return conclude(file, failure);
  }
  return conclude(file);
}

function showLive(message) {
  if (message.type === "final") transcript.add(message);
  transcript.partial.textContent = message.type === "partial" ? message.text : "";
}

async function record() {
  const { streams, limits } = model;
  const microphone = new Microphone();
  work = {};
  render();
  try {
    await microphone.open();
  } catch (error) {
    work = null;
    return complain(error.message);
  }
  const stopped = new Promise((resolve) => (work = { stop: resolve }));
  begin("Recording", "Listening…");
  const stream = streams ? new api.Stream(microphone.sampleRate, showLive) : null;
  const ended = stream?.done.then(() => null, (failure) => failure);
  // A recording that goes as a file stops a second short of what the server would refuse.
  const mostSeconds = Math.min(limits.max_seconds, (limits.max_upload_mb * 1e6) / 2 / microphone.sampleRate) - 1;
  microphone.onSamples = (samples) => {
    stream?.send(samples);
    $("level").value = Math.sqrt(Math.max(...samples) / 32767) || 0;
    if (!stream && microphone.seconds > mostSeconds) work.stop("The recording stopped at the server's limit.");
  };
  microphone.unplugged.then(() => work?.stop?.("The microphone was disconnected."));

  const reason = await Promise.race([stopped, ended ?? stopped]);
  microphone.close();
  const file = microphone.file("Recording");
  if (stream) {
    stream.end();
    work = { cancel: stream.abort };
    setText("activity", "Finishing…");
    render();
    const failure = await ended;
    transcript.add({ text: transcript.partial.textContent, words: [] }); // A lost connection leaves some.
    transcript.partial.textContent = "";
    await conclude(file, failure);
  } else {
    await upload(file);
  }
  if (typeof reason === "string" && $("problem").hidden) complain(reason);
}

function take(files) {
  if (work) complain("Stop or cancel this transcript before you start another.");
  else if (files.length > 1) complain("Drop one file at a time.");
  else if (files.length && !model) complain(`${files[0].name}: The server is not ready.`, files[0]);
  else if (files.length) upload(files[0]);
}

$("choose").onclick = () => $("file").click();
$("record").onclick = () => (work ? work.stop() : record());
$("cancel").onclick = () => work.cancel();
$("retry").onclick = () => upload(failedFile);
$("copy").onclick = () =>
  navigator.clipboard.writeText(transcript.text).then(
    () => setText("activity", "Copied."),
    () => complain("The browser didn't allow copying. Select the text instead."),
  );
$("file").onchange = () => {
  take([...$("file").files]);
  $("file").value = ""; // So that the same file can be chosen again.
};
$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  api.setKey($("key").value);
  $("key").value = "";
  await checkServer();
  complain(status === "locked" ? "That is not this server's key." : "", failedFile);
};

// A file may be dropped anywhere, since a near miss would have the browser leave the page.
document.ondragover = (event) => {
  event.preventDefault();
  $("drop").classList.add("over");
};
document.ondragleave = () => $("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  $("drop").classList.remove("over");
  take([...event.dataTransfer.files]);
};

watchServer();
