// The images that go with the next message. They are pasted, dropped or picked, and kept as data: URLs.

import { element, quietButton } from "./elements.js";

const AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_BYTES = 1 << 20; // every request carries all images of its conversation, so larger ones are shrunk
const LONGEST_SIDE = 2048;
const list = document.getElementById("attachments");

let images = [];
let reading = Promise.resolve();

function asDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}

// The browser turns a photo upright when it decodes it, and may know formats that the server does not.
async function read(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read`);
  });
  if (AS_THEY_ARE.includes(file.type) && file.size <= MOST_BYTES) return asDataUrl(file);
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(Math.round(side * scale), 1));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function setAttachments(urls) {
  images = urls;
  const entries = images.map((src, index) => {
    const remove = () => setAttachments(images.filter((_, other) => other !== index));
    const button = quietButton("\u00d7", remove, { ariaLabel: `Remove image ${index + 1}` });
    return element("li", {}, element("img", { src, alt: `Image ${index + 1}` }), button);
  });
  list.replaceChildren(...entries);
  list.hidden = !entries.length;
}

// Returns the images, once all that were added have been read.
export async function attachments() {
  await reading;
  return images;
}

export function listenForImages(onError) {
  const add = (files) => {
    for (const file of files) reading = reading.then(() => read(file)).then((url) => setAttachments([...images, url]), onError);
  };
  const picker = document.getElementById("files");
  document.getElementById("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => (add(picker.files), (picker.value = "")));
  addEventListener("paste", (event) => {
    // Office programs copy a picture of the text beside the text itself.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    add(files);
  });
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (event.dataTransfer.files.length) event.preventDefault();
    add(event.dataTransfer.files);
  });
}
