// Records from the microphone, at the device's own sample rate.

const WHY_NOT = {
  NotAllowedError: "The microphone is blocked. Allow it in this site's settings, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone can't be opened. Another program may be using it.",
};

export class Microphone {
  onSamples = () => {}; // Gets each block, as an Int16Array.
  bytes = 0;
  #blocks = [];
  #media;
  #context;

  /** It throws an error whose message is fit to show. */
  async open() {
    if (!navigator.mediaDevices) {
      throw new Error("Browsers allow a microphone only over HTTPS, or at localhost. Choose a file instead.");
    }
    try {
      // A browser's processing is meant for calls, and is unlike anything that the model was trained on.
      this.#media = await navigator.mediaDevices.getUserMedia({
        audio: { echoCancellation: false, noiseSuppression: false },
      });
      this.#context = new AudioContext();
      await this.#context.audioWorklet.addModule("page/capture.js");
    } catch (error) {
      this.close();
      throw new Error(WHY_NOT[error.name] ?? `The microphone failed: ${error.message}`);
    }
    this.sampleRate = this.#context.sampleRate;
    this.unplugged = new Promise((resolve) => (this.#media.getAudioTracks()[0].onended = resolve));
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const capture = new AudioWorkletNode(this.#context, "capture", mono);
    capture.port.onmessage = ({ data }) => {
      this.#blocks.push(data);
      this.bytes += data.byteLength;
      this.onSamples(data);
    };
    this.#context.createMediaStreamSource(this.#media).connect(capture);
  }

  get seconds() {
    return this.bytes / 2 / this.sampleRate;
  }

  close() {
    this.onSamples = () => {};
    this.#media?.getTracks().forEach((track) => track.stop());
    this.#context?.close();
  }

  /** All that was recorded, as a WAV file. */
  file(name) {
    const format = [
      new Uint32Array([16]), // The size of what follows.
      new Uint16Array([1, 1]), // PCM, in one channel.
      new Uint32Array([this.sampleRate, 2 * this.sampleRate]), // Samples and bytes a second.
      new Uint16Array([2, 16]), // Bytes and bits in a sample.
    ];
    const header = ["RIFF", new Uint32Array([36 + this.bytes]), "WAVEfmt ", ...format];
    return new File([...header, "data", new Uint32Array([this.bytes]), ...this.#blocks], name, { type: "audio/wav" });
  }
}
