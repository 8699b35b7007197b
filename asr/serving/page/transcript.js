// Shows a transcript, and plays the words that are clicked. Whatever the server sends is only ever a text node.

// Seconds. A CTC model marks a moment inside each sound, so a word is longer than its times say.
const LEAD = 0.15;
const TAIL = 0.2;
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

export class Transcript {
  #words = []; // Each has an `element`, a `start` and an `end`.
  #stopAt = Infinity;
  #playing = null;

  constructor(finals, partial, player) {
    this.finals = finals;
    this.partial = partial;
    this.player = player;
    finals.addEventListener("click", (event) => this.#play(this.#indexOf(event.target)));
    finals.addEventListener("keydown", (event) => this.#onKey(event));
    player.addEventListener("play", () => this.#follow());
    player.addEventListener("timeupdate", () => this.#update()); // A hidden tab gets no animation frames.
  }

  get text() {
    return this.finals.textContent;
  }

  clear() {
    this.#words = [];
    this.finals.replaceChildren();
    this.partial.textContent = "";
    this.player.pause();
    this.player.hidden = true;
    URL.revokeObjectURL(this.player.src);
    this.player.removeAttribute("src");
  }

  /** The text keeps its own spacing, which some scripts have none of. */
  add({ text, words }) {
    if (text && this.finals.hasChildNodes()) this.finals.append(" ");
    let shown = 0;
    for (const { word, start, end } of words) {
      const place = text.indexOf(word, shown);
      if (place < 0) continue;
      const element = document.createElement("span");
      element.className = "word";
      element.textContent = word;
      this.finals.append(text.slice(shown, place), element);
      this.#words.push({ element, start, end });
      shown = place + word.length;
    }
    this.finals.append(...[text.slice(shown)].filter(Boolean));
  }

  /** Resolves to whether the browser can play it. If so the words become buttons, which share one tab stop. */
  async attach(file) {
    const playable = await new Promise((resolve) => {
      this.player.onloadedmetadata = () => resolve(true);
      this.player.onerror = () => resolve(false);
      this.player.src = URL.createObjectURL(file);
    });
    this.player.hidden = !playable;
    for (const [index, { element }] of playable ? this.#words.entries() : []) {
      element.setAttribute("role", "button");
      element.tabIndex = index ? -1 : 0;
    }
    return playable;
  }

  #indexOf(element) {
    return element.matches("[role=button]") ? this.#words.findIndex((word) => word.element === element) : -1;
  }

  #onKey(event) {
    const index = this.#indexOf(event.target);
    if (event.key in STEPS) this.#focus(index + STEPS[event.key]);
    else if (event.key === "Enter" || event.key === " ") this.#play(index);
    else return;
    event.preventDefault();
  }

  #focus(index) {
    const element = this.#words[index]?.element;
    if (!element) return;
    this.finals.querySelector("[tabindex='0']").tabIndex = -1;
    element.tabIndex = 0;
    element.focus();
  }

  #play(index) {
    const word = this.#words[index];
    if (!word) return;
    this.#focus(index);
    this.#stopAt = word.end + TAIL;
    this.player.currentTime = Math.max(word.start - LEAD, 0);
    this.player.play().catch(() => {}); // Another click may interrupt it.
  }

  #follow() {
    this.#update();
    if (!this.player.paused) requestAnimationFrame(() => this.#follow());
  }

  #update() {
    const now = this.player.currentTime;
    if (now >= this.#stopAt) this.player.pause();
    if (this.player.paused) this.#stopAt = Infinity;
    const word = this.player.paused ? null : this.#words.find(({ end }) => now < end);
    this.#playing?.element.classList.remove("playing");
    this.#playing = word && word.start - LEAD <= now + 0.001 ? word : null;
    this.#playing?.element.classList.add("playing");
  }
}
