// Requests to the server. Paths are relative, so each carries the token of the page's address.

export class RequestError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new RequestError("The server does not answer. Start `pcs-dask review` again, and open the address that it prints.");
  });
  if (!response.ok) throw new RequestError(await response.text(), response.status);
  return response.json();
}

export const getJson = (name, parameters = {}) => sendRequest(`api/${name}?${new URLSearchParams(parameters)}`);

export const postJson = (name, body) =>
  sendRequest(`api/${name}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
