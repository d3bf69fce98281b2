// An agent's sessions all open alike, but it names each in a header: after the general one come
// those of Claude Code, Codex (new and old) and OpenCode.
const SESSION_HEADERS = [
    "X-Session-Id",
    "X-Claude-Code-Session-Id",
    "Session-Id",
    "Session_Id",
    "X-Session-Affinity",
];

// A resumable stream is in one node's memory. Its id may end in ::MODEL, which a lookup omits.
function streamId(request) {
    let id = request.headersIn["X-Conversation-Id"] || request.args.conv_id;
    if (!id && request.uri.endsWith("/v1/streams/lookup")) {
        try {
            id = JSON.parse(request.requestText).conversation_ids[0];
        } catch (error) {
            return ""; // any node will refuse it
        }
    }
    return id ? String(id).split("::")[0] : "";
}

// Every turn of a conversation repeats its first user message, so that names it.
function firstUserText(request) {
    try {
        const fields = JSON.parse(request.requestText);
        const turns = fields.messages || fields.input; // the name in /v1/responses
        const content = Array.isArray(turns) ? turns.find((t) => t.role === "user").content : turns;
        return Array.isArray(content) ? content.map((part) => part.text).join("") : content;
    } catch (error) {
        return ""; // not a chat, or too long to be in memory: any node will do
    }
}

function name(request) {
    const session = SESSION_HEADERS.map((header) => request.headersIn[header]).find(Boolean);
    return streamId(request) || session || firstUserText(request) || request.variables.request_id;
}

export default { name };
