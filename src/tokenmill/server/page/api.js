// The two routes that the page uses. Their paths are relative, so that it works behind a proxy's prefix.

async function request(path, key, options = {}) {
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function listModels(key) {
  const { data } = await (await request("v1/models", key)).json();
  return data.filter((model) => model.task === "generate");
}

// Yields the events of a streamed chat completion.
export async function* streamChat(body, key, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await request("v1/chat/completions", key, { method: "POST", body: JSON.stringify(streamed), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the reply did");
}
