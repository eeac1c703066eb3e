/** Times one reply as its tokens reach the page. */
export class Speedometer {
  readonly #start = performance.now();
  #first = 0;
  #last = 0;
  #tokens = 0;

  count(tokens: number): void {
    if (tokens === 0) return;
    this.#last = performance.now();
    if (this.#tokens === 0) this.#first = this.#last;
    this.#tokens += tokens;
  }

  /** The rate leaves out the first token, whose time is mostly the prompt's. */
  toString(): string {
    if (this.#tokens === 0) return "";
    const wait = this.#first - this.#start;
    const first = `first token in ${wait < 1000 ? `${wait.toFixed(0)} ms` : `${(wait / 1000).toFixed(1)} s`}`;
    if (this.#last === this.#first) return first;
    const rate = (1000 * (this.#tokens - 1)) / (this.#last - this.#first);
    return `${first} · ${rate.toFixed(rate < 1 ? 2 : 1)} tokens/s`;
  }
}
