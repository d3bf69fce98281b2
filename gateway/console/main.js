// Starts each part of the console, and hands them every reading of the server.

import { offerModels, startChat } from "./chat.js";
import { drawFailure, drawHealth, drawLocked } from "./health.js";
import { record } from "./history.js";
import { keyIsWanted, startKey } from "./key.js";
import { drawPlots, startPlots } from "./plots.js";
import { startPolling } from "./poll.js";
import { drawPool } from "./pool.js";
import { takeSnapshot } from "./snapshot.js";
import { startTheme } from "./theme.js";

async function refresh() {
  if (keyIsWanted()) {
    drawLocked();
    return true;
  }
  const snapshot = await takeSnapshot().catch(drawFailure);
  if (!snapshot) return false;
  record(snapshot);
  drawHealth(snapshot);
  drawPlots(snapshot.models);
  drawPool(snapshot.models);
  offerModels(snapshot.models);
  return true;
}

startTheme();
startPlots();
startChat();
const refreshNow = startPolling(refresh);
startKey(refreshNow);
