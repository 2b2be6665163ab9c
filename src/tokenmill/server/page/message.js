// One message on the page.

import { copyButton, element, quietButton } from "./elements.js";
import { renderMarkdown } from "./markdown.js";

function describe({ model, tokens, tokensPerSecond, firstTokenSeconds, ending }) {
  const parts = [
    model,
    tokens && `${tokens} tokens`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    firstTokenSeconds && `first after ${firstTokenSeconds.toFixed(2)} s`,
    ending,
  ];
  return parts.filter(Boolean).join(" \u00b7 ");
}

export function userView(message) {
  const images = (message.images ?? []).map((src, index) => element("img", { src, alt: `Image ${index + 1}` }));
  return element("article", { className: "user", dir: "auto" }, ...images, message.content);
}

export class ReplyView {
  constructor(message, regenerate) {
    this.message = message;
    this.thoughts = element("div", { dir: "auto" });
    this.reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.thoughts);
    this.body = element("div", { className: "content", dir: "auto" });
    this.figures = element("span");
    this.regenerate = quietButton("Regenerate", regenerate, { hidden: true });
    const footer = element("footer", {}, this.figures, copyButton(() => message.content), this.regenerate);
    this.root = element("article", { className: "assistant" }, this.reasoning, this.body, footer);
    this.wasThinking = false;
  }

  // Reasoning is open while it is written, and folds when the answer begins. Otherwise it stays as the user left it.
  update(isStreaming) {
    const { reasoning, content, figures } = this.message;
    const isThinking = isStreaming && Boolean(reasoning) && !content;
    if (isThinking !== this.wasThinking) this.reasoning.open = isThinking;
    this.wasThinking = isThinking;
    this.reasoning.hidden = !reasoning;
    this.thoughts.textContent = reasoning;
    // Blocks that have not changed stay, so that a selection in them survives.
    const blocks = [...renderMarkdown(content).childNodes];
    const changed = [...this.body.childNodes].findIndex((block, index) => !block.isEqualNode(blocks[index] ?? null));
    while (changed >= 0 && this.body.childNodes.length > changed) this.body.lastChild.remove();
    this.body.append(...blocks.slice(this.body.childNodes.length));
    this.figures.textContent = describe(figures) + (isStreaming && !figures.tokens ? " \u00b7 waiting" : "");
    this.root.ariaBusy = isStreaming;
  }
}
