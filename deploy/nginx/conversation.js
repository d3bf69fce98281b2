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
    return request.headersIn["X-Session-Id"] || firstUserText(request) || request.variables.request_id;
}

export default { name };
