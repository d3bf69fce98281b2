// The request for a turn's reply.

import { imageUrl } from "./images.js";
import { modelNamed, options } from "./options.js";
import { isLeftOut, pathTo, systemOf } from "./turns.js";

/** Return its `body`, and whether that is `withoutImages` of earlier turns, for a text model. */
export async function bodyOf(turn) {
  const { model, temperature, maxTokens } = options();
  const path = pathTo(turn);
  const system = systemOf(path);
  const earlier = path.slice(turn.skipped, -1).filter((each) => !isLeftOut(each));
  const withoutImages =
    modelNamed(model)?.readsImages === false && earlier.some(({ images }) => images.length);
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  // A question with no reply is sent too. The server joins such turns where a template needs that.
  for (const { question, images, answer, reasoning } of earlier) {
    messages.push(await userMessage(question, withoutImages ? [] : images));
    const thought = reasoning && { reasoning_content: reasoning };
    if (answer) messages.push({ role: "assistant", content: answer, ...thought });
  }
  messages.push(await userMessage(turn.question, turn.images));
  const body = {
    model,
    messages,
    temperature: temperature ? Number(temperature) : undefined,
    max_tokens: maxTokens ? Number(maxTokens) : undefined,
    timings_per_token: true, // so that a stopped reply has them too
  };
  return { body, withoutImages };
}

async function userMessage(text, images) {
  const urls = (await Promise.all(images.map(imageUrl))).filter(Boolean);
  if (!urls.length) return { role: "user", content: text };
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
