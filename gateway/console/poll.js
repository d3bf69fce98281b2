// When to read the server: one reading at a time, and none while the page is hidden.

const SHORTEST_MS = 1000;
export const LONGEST_MS = 5000;
const REST_FACTOR = 10; // a server that is slow to answer is asked less often

/**
 * `read` resolves to whether it succeeded. Returns a function that asks for a reading now, and
 * resolves once one that began after the call has ended.
 */
export function startPolling(read) {
  let timer;
  let latest = Promise.resolve(); // the reading that runs, or waits to
  let isWaiting = false;
  let failures = 0;

  function poll() {
    if (!isWaiting) latest = latest.then(readOnce).catch(reportError);
    isWaiting = true;
    return latest;
  }

  async function readOnce() {
    isWaiting = false;
    clearTimeout(timer);
    if (document.hidden) return;
    const started = performance.now();
    try {
      failures = (await read()) ? 0 : failures + 1;
    } finally {
      const took = performance.now() - started;
      const rest = Math.max(SHORTEST_MS, SHORTEST_MS * failures, REST_FACTOR * took);
      timer = setTimeout(poll, Math.min(rest, LONGEST_MS));
    }
  }

  document.addEventListener("visibilitychange", poll);
  poll();
  return poll;
}
