// @ts-check

/**
 * Keeps a case's page current. The node holds each request until the awaited entry exists, or a few seconds pass.
 * An answer that awaits nothing, as after the sign-in has ended, replaces the page for the last time.
 * While the node gives no such answer, the page says so.
 * @returns {Promise<void>}
 */
async function follow() {
  const offline = document.querySelector("#offline");
  for (let main = document.querySelector("main"); main?.dataset.await; main = document.querySelector("main")) {
    try {
      const answer = await fetch(`?await=${main.dataset.await}`, { signal: AbortSignal.timeout(15000) });
      if (answer.status >= 500) throw new Error(answer.statusText);
      const next = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
      if (!next) throw new Error("not a page");
      offline?.toggleAttribute("hidden", true);
      if (!next.isEqualNode(main)) main.replaceWith(next);
      await new Promise((resume) => setTimeout(resume, 250));
    } catch {
      offline?.toggleAttribute("hidden", false);
      await new Promise((resume) => setTimeout(resume, 2000));
    }
  }
}

void follow();
