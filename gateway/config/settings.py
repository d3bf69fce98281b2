"""The gateway's own flags: those of the server, and those of a model's chats and replies."""

import ipaddress
import re
import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

import orjson

from gateway.config.builtin_templates import LAYOUTS
from protocol.launch.engine import ENGINE_VARIABLE
from protocol.options import Option, comma_list

_FOR_EVER = 1e9  # seconds
_KEY_COMMENT = re.compile(r"(^|\s)(#|(;|//)(\s|$)).*")
_HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class ReasoningFormat(StrEnum):
    """The value of --reasoning-format: where a reply's reasoning goes."""

    AUTO = "auto"
    NONE = "none"
    DEEPSEEK = "deepseek"
    DEEPSEEK_LEGACY = "deepseek-legacy"


class Thinking(StrEnum):
    """The value of --reasoning: whether the template asks the model to reason."""

    ON = "on"
    OFF = "off"
    AUTO = "auto"


def _parse_json_object(text: str) -> dict[str, Any]:
    value = orjson.loads(text)
    if not isinstance(value, dict):
        raise ValueError("write a JSON object")
    return value


def _parse_key_file(text: str) -> tuple[str, ...]:
    """Parse a key file: keys between commas or line breaks, and comments."""
    lines = [_KEY_COMMENT.sub("", line) for line in text.splitlines()]
    return comma_list(",".join(lines))


def _parse_keys(text: str) -> tuple[str, ...]:
    """Parse a flag's keys. It must have one, or the server would be open by mistake."""
    keys = _parse_key_file(text)
    if not keys:
        raise ValueError("it holds no key")
    return keys


def _parse_store(text: str) -> str:
    """Refuse a URL that the store cannot use. No error quotes it, as it may hold a password."""
    if "://" not in text:
        return text
    if not text.startswith(("postgresql://", "postgres://")):
        raise ValueError("give a file's path, off, or a URL that begins with postgresql://")
    from sqlalchemy import make_url

    try:
        is_valid = "@" not in (make_url(text).host or "")
    except ValueError:  # its port is no number
        is_valid = False
    if not is_valid:
        raise ValueError("write postgresql://USER:PASSWORD@HOST:PORT/NAME, and %40 for another @")
    return text


def _parse_template(text: str) -> str:
    """Accept Jinja text or a built-in name. As Jinja, a mistyped name would be the whole prompt."""
    if len(text.split()) != 1 or "{" in text:
        return text
    name = text.strip().lower()
    if name not in LAYOUTS:
        raise ValueError(
            "leave the flag out for the model's own template, give a file to"
            f" --chat-template-file, or choose from {', '.join(LAYOUTS)}"
        )
    return name


def _parse_timeout(text: str) -> float:
    seconds = float(text)
    return _FOR_EVER if seconds <= 0 else seconds


def _parse_header_names(text: str) -> tuple[str, ...]:
    names = comma_list(text)
    if not names or not all(_HTTP_TOKEN.fullmatch(name) for name in names):
        raise ValueError("write names with commas between them, or *")
    return names


def _parse_marker(text: str) -> str:
    if not text:
        raise ValueError("it cannot be empty")
    return text


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".sock")


def _parse_prefix(text: str) -> str:
    if set(text) & set("{}?# "):
        raise ValueError("write a plain path, as in /llm")
    return f"/{text.strip('/')}".rstrip("/")


ENGINE_OPTION = Option(
    "the folder of another llama.cpp, as slotpool-engine prints it",
    "--engine",
    env=ENGINE_VARIABLE,
    is_path=True,
)


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """The flags of the whole server: its addresses, access, limits and routes."""

    config: Annotated[
        str, Option("a TOML file that lists models or keys", "--config", is_path=True)
    ] = ""
    check: Annotated[bool, Option("print where the workers would go, and exit", "--check")] = False
    engine: Annotated[str, ENGINE_OPTION] = ""
    make_key: Annotated[
        str | None, Option("print a new key of this name and its table, and exit", "--make-key")
    ] = None
    hosts: Annotated[
        tuple[str, ...],
        Option(
            "addresses or .sock paths; default 127.0.0.1",
            "--host",
            env="LLAMA_ARG_HOST",
            parse=comma_list,
        ),
    ] = ("127.0.0.1",)
    port: Annotated[
        int, Option("port; 0 picks one", "--port", env="LLAMA_ARG_PORT", low=0, high=65535)
    ] = 8080
    reuse_port: Annotated[
        bool, Option("share the port", "--reuse-port", env="LLAMA_ARG_REUSE_PORT")
    ] = False
    api_prefix: Annotated[
        str,
        Option(
            "path before every route",
            "--api-prefix",
            env="LLAMA_ARG_API_PREFIX",
            parse=_parse_prefix,
        ),
    ] = ""

    api_keys: Annotated[
        tuple[str, ...],
        Option(
            "keys that clients must give",
            "--api-key",
            env="LLAMA_API_KEY",
            is_secret=True,
            parse=_parse_keys,
            repeats=True,
        ),
    ] = ()
    file_keys: Annotated[
        tuple[str, ...],
        Option(
            "a file of such keys, one a line",
            file_flags="--api-key-file",
            env="LLAMA_ARG_API_KEY_FILE",
            is_secret=True,
            parse=_parse_key_file,
            repeats=True,
        ),
    ] = ()
    admin_keys: Annotated[
        tuple[str, ...],
        Option(
            "key for the routes that change the server",
            "--admin-key",
            env="SLOTPOOL_ADMIN_KEY",
            is_secret=True,
            parse=_parse_keys,
            repeats=True,
        ),
    ] = ()
    allows_unauthenticated: Annotated[
        bool,
        Option(
            "listen beyond loopback though there is no key",
            "--allow-unauthenticated",
            env="SLOTPOOL_ALLOW_UNAUTHENTICATED",
        ),
    ] = False
    public_load: Annotated[
        bool,
        Option(
            "serve /metrics/load without a key, as llm-d's endpoint picker needs",
            "--public-load",
            env="SLOTPOOL_PUBLIC_LOAD",
        ),
    ] = False
    public_adapters: Annotated[
        bool,
        Option(
            "do the same, and also name the LoRA adapters that are in use",
            "--public-adapters",
            env="SLOTPOOL_PUBLIC_ADAPTERS",
        ),
    ] = False
    keys_share_cache: Annotated[
        bool,
        Option(
            "let keys reuse, and so detect, each other's cached prompts",
            "--keys-share-cache",
            env="SLOTPOOL_KEYS_SHARE_CACHE",
        ),
    ] = False
    media_path: Annotated[
        str,
        Option("folder from which file:// URLs are read", "--media-path", is_path=True),
    ] = ""
    media_urls: Annotated[
        bool,
        Option(
            "fetch images and audio from http(s) URLs",
            "--media-urls",
            "--no-media-urls",
            env="SLOTPOOL_MEDIA_URLS",
        ),
    ] = True
    media_private_urls: Annotated[
        bool,
        Option(
            "also from addresses that are not public",
            "--media-allow-private-urls",
            env="LLAMA_ARG_MEDIA_ALLOW_PRIVATE_URLS",
        ),
    ] = False
    media_marker: Annotated[
        str,
        Option(
            "what stands for a file beside multimodal_data; random by default",
            "--media-marker",
            env="LLAMA_MEDIA_MARKER",
            parse=_parse_marker,
        ),
    ] = f"<__media_{secrets.token_hex(16)}__>"
    ssl_cert_file: Annotated[
        str,
        Option("PEM certificate", "--ssl-cert-file", env="LLAMA_ARG_SSL_CERT_FILE", is_path=True),
    ] = ""
    ssl_key_file: Annotated[
        str, Option("its private key", "--ssl-key-file", env="LLAMA_ARG_SSL_KEY_FILE", is_path=True)
    ] = ""
    cors_origins: Annotated[
        tuple[str, ...],
        Option(
            "origins of pages that may call, * for all, or localhost for no other page; by default"
            " all if a key is needed, and otherwise local pages and apps",
            "--cors-origins",
            env="LLAMA_ARG_CORS_ORIGINS",
            parse=comma_list,
        ),
    ] = ()
    cors_methods: Annotated[
        tuple[str, ...],
        Option(
            "methods that they may use",
            "--cors-methods",
            env="LLAMA_ARG_CORS_METHODS",
            parse=lambda text: _parse_header_names(text.upper()),
        ),
    ] = ("GET", "POST", "DELETE", "OPTIONS")
    cors_headers: Annotated[
        tuple[str, ...],
        Option(
            "headers that they may send; default *",
            "--cors-headers",
            env="LLAMA_ARG_CORS_HEADERS",
            parse=_parse_header_names,
        ),
    ] = ("*",)
    cors_credentials: Annotated[
        bool | None,
        Option(
            "whether they may send cookies; by default, if listed by name",
            "--cors-credentials",
            "--no-cors-credentials",
            env="LLAMA_ARG_CORS_CREDENTIALS",
        ),
    ] = None

    max_queue: Annotated[
        int, Option("requests that may wait for a model", "--max-queue", low=0)
    ] = 1024
    queue_timeout: Annotated[
        float, Option("seconds that one may wait", "--queue-timeout", low=0)
    ] = 300.0
    body_memory: Annotated[
        int, Option("MiB that the bodies of all requests may take", "--body-memory", low=1)
    ] = 256
    store: Annotated[
        str,
        Option(
            "where responses, batches and usage are kept: a file, a postgresql:// URL, or off",
            "--store",
            env="SLOTPOOL_STORE",
            parse=_parse_store,
            is_secret=True,
        ),
    ] = field(default="", repr=False)
    store_days: Annotated[
        float, Option("days for which the store keeps a response or a file", "--store-days", low=0)
    ] = 30.0
    store_mib: Annotated[int, Option("MiB that the store may hold", "--store-size", low=1)] = 4096
    drain_timeout: Annotated[
        float, Option("seconds to finish requests after SIGTERM", "--drain-timeout", low=0)
    ] = 60.0
    client_timeout: Annotated[
        float,
        Option(
            "seconds that a client may take to send, or not read; 0 for any",
            "-to --timeout",
            env="LLAMA_ARG_TIMEOUT",
            parse=_parse_timeout,
            low=1,
        ),
    ] = 120.0
    ping_interval: Annotated[
        float,
        Option(
            "seconds between keep-alives in a silent stream; -1 for none",
            "--sse-ping-interval",
            env="LLAMA_ARG_SSE_PING_INTERVAL",
            low=-1,
        ),
    ] = 15.0

    no_slots: Annotated[
        bool,
        Option(
            "turn /slots off, or on again",
            "--no-slots",
            "--slots",
            env="LLAMA_ARG_NO_ENDPOINT_SLOTS",
        ),
    ] = False
    show_prompts: Annotated[bool, Option("show prompts in /slots", "--slots-show-prompts")] = False
    ui: Annotated[
        bool,
        Option("serve the console at /", "--ui --webui", "--no-ui --no-webui", env="LLAMA_ARG_UI"),
    ] = True

    listen_workers: Annotated[
        str, Option("accept workers of other hosts at tcp://ADDRESS:PORT", "--listen-workers")
    ] = ""
    key_file: Annotated[
        str, Option("this gateway's secret key, for that link", "--key", is_path=True)
    ] = ""
    allowed_keys: Annotated[
        str, Option("a folder of the workers' public keys", "--allowed-keys", is_path=True)
    ] = ""

    @property
    def unnamed_keys(self) -> tuple[str, ...]:
        """The API keys from flags and key files, as opposed to a config file's [[keys]]."""
        return self.api_keys + self.file_keys + self.admin_keys

    @property
    def wide_hosts(self) -> list[str]:
        """The addresses of --host that other machines may reach."""
        return [host for host in self.hosts if not _is_local(host)]


@dataclass(frozen=True, slots=True)
class ChatSettings:
    """One model's flags that only the gateway reads: its chat template, reasoning and replies."""

    tags: Annotated[
        tuple[str, ...],
        Option(
            "tags shown in /v1/models",
            "--tags",
            env="LLAMA_ARG_TAGS",
            parse=comma_list,
            repeats=True,
        ),
    ] = ()
    chat_template: Annotated[
        str,
        Option(
            "Jinja text, or a built-in name such as chatml or llama3",
            "--chat-template",
            env="LLAMA_ARG_CHAT_TEMPLATE",
            parse=_parse_template,
        ),
    ] = ""
    file_template: Annotated[
        str,
        Option(
            "a file of Jinja text",
            file_flags="--chat-template-file",
            env="LLAMA_ARG_CHAT_TEMPLATE_FILE",
        ),
    ] = ""
    template_kwargs: Annotated[
        dict[str, Any] | None,
        Option(
            "the template's variables, as JSON",
            "--chat-template-kwargs",
            env="LLAMA_ARG_CHAT_TEMPLATE_KWARGS",
            parse=_parse_json_object,
        ),
    ] = None
    prefill: Annotated[
        bool,
        Option(
            "continue a last assistant message",
            "--prefill-assistant",
            "--no-prefill-assistant",
            env="LLAMA_ARG_PREFILL_ASSISTANT",
        ),
    ] = True
    reasoning_format: Annotated[
        ReasoningFormat, Option("where thinking goes", "--reasoning-format", env="LLAMA_ARG_THINK")
    ] = ReasoningFormat.AUTO
    thinking: Annotated[
        Thinking, Option("whether to think", "-rea --reasoning", env="LLAMA_ARG_REASONING")
    ] = Thinking.AUTO
    reasoning_effort: Annotated[
        str,
        Option(
            "effort that the template is told",
            "--reasoning-effort",
            env="LLAMA_ARG_REASONING_EFFORT",
        ),
    ] = ""
    reasoning_budget: Annotated[
        int,
        Option(
            "most tokens of thinking; -1 for any",
            "--reasoning-budget",
            env="LLAMA_ARG_THINK_BUDGET",
            low=-1,
        ),
    ] = -1
    reasoning_budget_message: Annotated[
        str,
        Option(
            "text that ends a thought which has spent its budget",
            "--reasoning-budget-message",
            env="LLAMA_ARG_THINK_BUDGET_MESSAGE",
        ),
    ] = ""
    reasoning_preserve: Annotated[
        bool,
        Option(
            "keep the reasoning of earlier turns, where the template can",
            "--reasoning-preserve",
            "--no-reasoning-preserve",
            env="LLAMA_ARG_REASONING_PRESERVE",
        ),
    ] = True
    json_schema: Annotated[
        dict[str, Any] | None,
        Option(
            "schema for requests with none",
            "-j --json-schema",
            file_flags="-jf --json-schema-file",
            parse=_parse_json_object,
        ),
    ] = None
    checks_schemas: Annotated[
        bool,
        Option(
            "fail a reply that breaks a keyword of its schema which no grammar enforces",
            "--schema-check",
            "--no-schema-check",
        ),
    ] = True
    spm_infill: Annotated[bool, Option("put the suffix before the prefix", "--spm-infill")] = False
    embd_normalize: Annotated[
        int,
        Option("norm of embeddings: -1 none, 0 int16, or p", "--embd-normalize", low=-1, high=64),
    ] = 2

    @property
    def template(self) -> str:
        return self.file_template or self.chat_template
