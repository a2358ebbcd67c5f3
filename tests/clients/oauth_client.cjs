// An official TypeScript client, which signs in. It makes the call on each line of its input.

const [clientModule, transportModule, url] = process.argv.slice(2);
const { Client } = require(clientModule);
const { StreamableHTTPClientTransport } = require(transportModule);

const redirectUrl = "http://127.0.0.1:9/back";
/** @type {Record<string, unknown>} */
const kept = {};
/** @type {URLSearchParams | undefined} */
let returned;
const authProvider = {
  redirectUrl,
  clientMetadata: { redirect_uris: [redirectUrl], grant_types: ["authorization_code", "refresh_token"] },
  /** Plays the browser. @param {URL} page */
  async redirectToAuthorization(page) {
    while (!page.href.startsWith(redirectUrl)) {
      const response = await fetch(page, { redirect: "manual" });
      page = new URL(response.headers.get("location") ?? (await response.text()));
    }
    returned = page.searchParams;
  },
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => kept[name];
  authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (/** @type {unknown} */ value) => void (kept[name] = value);
}

let client, transport;

/** Tries again after a sign-in. @template T @param {() => Promise<T>} attempt @returns {Promise<T>} */
async function signedIn(attempt) {
  try {
    return await attempt();
  } catch (error) {
    if (!returned) throw error;
    await transport.finishAuth(returned.get("code"), returned.get("iss") ?? undefined);
    returned = undefined;
    return attempt();
  }
}

(async () => {
  await signedIn(() => {
    client = new Client({ name: "test", version: "1" });
    transport = new StreamableHTTPClientTransport(new URL(url), { authProvider });
    return client.connect(transport);
  });
  for await (const line of require("readline").createInterface({ input: process.stdin }))
    console.log(JSON.stringify(await signedIn(() => client.callTool(JSON.parse(line)))));
  await client.close();
})();
