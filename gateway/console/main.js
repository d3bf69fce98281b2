// Starts each part of the console, and hands them every reading of the server.

import { noteOutage, offerModels, startChat } from "./chat/chat.js";
import { drawFailure, drawHealth, drawLocked } from "./health.js";
import { isLocked, noteKeyName, startKey } from "./key.js";
import { readBatches, startBatches } from "./panels/batches.js";
import { drawCache, startCache } from "./panels/cache.js";
import { drawGpus } from "./panels/gpus.js";
import { record } from "./panels/history.js";
import { startOrders } from "./panels/orders.js";
import { drawPlots, startPlots } from "./panels/plots.js";
import { drawPool } from "./panels/pool.js";
import { readRequests, startRequests } from "./panels/requests.js";
import { drawUsage, startUsage } from "./panels/usage.js";
import { startPolling } from "./poll.js";
import { takeSnapshot } from "./snapshot.js";
import { startTheme } from "./theme.js";
import { currentView, startViews } from "./views.js";

const READERS = [
  noteKeyName,
  record,
  drawHealth,
  drawPlots,
  drawGpus,
  drawPool,
  drawCache,
  drawUsage,
  offerModels,
];

async function refresh() {
  if (isLocked()) {
    drawLocked();
    return true;
  }
  const snapshot = await takeSnapshot().catch(drawFailure);
  if (!snapshot) {
    noteOutage();
    return false;
  }
  for (const read of READERS) read(snapshot);
  if (currentView() === "requests") await Promise.all([readRequests(snapshot), readBatches()]);
  return true;
}

startTheme();
startViews();
startPlots();
startCache();
startUsage();
startRequests();
startChat();
const refreshNow = startPolling(refresh);
startKey(refreshNow);
startOrders(refreshNow);
startBatches(refreshNow);
addEventListener("hashchange", refreshNow);
// A page that the Back button restores has missed what other tabs wrote meanwhile.
addEventListener("pageshow", (event) => event.persisted && location.reload());
