/** Shows a benchmark's report. */

import { copy, element, find, saveJson } from "../common/dom.ts";
import { describeDevice } from "../common/listings.ts";
import type { KernelTime } from "../kilnlm.js";
import type { Report } from "./measure.ts";

const number = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

export function showReport(report: Report & { load_seconds: number }): void {
  const { model, prefill, decode, kernels } = report;
  const json = JSON.stringify(report, null, 2);
  find("#ran-on").textContent = `${model.name}, ${model.quant} · ${describeDevice(model.device)}`;
  find("#figures").replaceChildren(
    figure("Decode", decode.median, `tokens/s, over ${decode.tokens} tokens`),
    figure("Prefill", prefill.median, `tokens/s, over ${prefill.tokens} tokens`),
    figure("Load", report.load_seconds, "seconds, with any download"),
  );
  const of = (phase: KernelTime["phase"]) => kernels.filter((kernel) => kernel.phase === phase);
  find("#kernels").replaceChildren(
    ...kernelTable("Kernels that decode one token", of("decode")),
    ...kernelTable(`Kernels that prefill ${of("prefill")[0]?.tokens} tokens`, of("prefill")),
  );
  find<HTMLTextAreaElement>("#json").value = json;
  find("#copy").onclick = () => copy(json, find("#copy"));
  find("#save").onclick = () => saveJson("kilnlm-benchmark.json", report);
  find("#results").hidden = false;
}

function figure(name: string, value: number, unit: string): HTMLElement {
  const amount = element("dd", {}, element("b", {}, number(value)), element("small", {}, unit));
  return element("div", { className: "card" }, element("dt", {}, name), amount);
}

function kernelTable(title: string, kernels: KernelTime[]): HTMLElement[] {
  const cost = (kernel: KernelTime) => kernel.launches * kernel.microseconds;
  const total = kernels.reduce((sum, kernel) => sum + cost(kernel), 0) || 1;
  const row = (tag: "th" | "td", ...cells: (Node | string)[][]) =>
    element("tr", {}, ...cells.map((parts) => element(tag, {}, ...parts)));
  const rows = kernels
    .toSorted((a, b) => cost(b) - cost(a))
    .map((each) =>
      row(
        "td",
        [each.kernel, element("small", {}, each.weights)],
        [each.variant ?? "the only one"],
        [number(each.microseconds)],
        [String(each.launches)],
        [
          element("progress", { value: cost(each) / total, ariaHidden: "true" }),
          `${Math.round((100 * cost(each)) / total)}%`,
        ],
      ),
    );
  const table = element("table", {}, row("th", ["Kernel"], ["Variant"], ["µs each"], ["Launches"], ["Share"]), ...rows);
  return [element("h2", {}, title), element("section", { className: "card", tabIndex: 0, ariaLabel: title }, table)];
}
