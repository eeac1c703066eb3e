/** The parts of index.html that the script reads or changes. */

function find<T extends HTMLElement>(id: string, type: new () => T): T {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`index.html has no ${type.name} with the id ${id}.`);
  return element;
}

export const page = {
  models: find("models", HTMLSelectElement),
  newChat: find("new-chat", HTMLButtonElement),
  scroller: find("scroller", HTMLElement),
  transcript: find("transcript", HTMLElement),
  suggestions: find("suggestions", HTMLFieldSetElement),
  error: find("error", HTMLElement),
  software: find("software", HTMLElement),
  download: find("download", HTMLElement),
  downloadName: find("download-name", HTMLElement),
  downloadStatus: find("download-status", HTMLElement),
  load: find("load", HTMLButtonElement),
  progress: find("progress", HTMLProgressElement),
  composer: find("composer", HTMLFormElement),
  message: find("message", HTMLTextAreaElement),
  send: find("send", HTMLButtonElement),
  stop: find("stop", HTMLButtonElement),
  device: find("device", HTMLElement),
  speed: find("speed", HTMLElement),
};
