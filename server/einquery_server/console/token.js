// The dialog that asks for the server's token. It stays open until the server accepts one.

import { request } from "./api.js";
import { byId } from "./dom.js";
import { tabStore } from "./storage.js";

export function askForToken() {
  if (byId("token-dialog").open) return;
  byId("token-error").textContent = "";
  byId("token-dialog").showModal();
}

async function checked(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("A token is printable ASCII, with no spaces.");
  await request("GET", "devices", { headers: { Authorization: `Bearer ${token}` } });
  return token;
}

export function setUpToken(accepted) {
  byId("change-token").addEventListener("click", askForToken);
  byId("token-close").addEventListener("click", () => byId("token-dialog").close());
  byId("token-dialog").addEventListener("close", () => (byId("token").value = ""));
  byId("token-dialog").addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      tabStore.set("token", await checked(byId("token").value.trim()));
    } catch (error) {
      byId("token-error").textContent = error.status === 401 ? "The token is wrong." : error.message;
      byId("token").focus();
      byId("token").select();
      return;
    }
    byId("token-dialog").close();
    accepted();
  });
}
