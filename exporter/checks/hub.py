"""Whether models can be fetched and stored."""

from collections.abc import Iterator

from exporter.checks.model import Opinion, Status, check, size_in_words
from exporter.checks.reach import explain
from exporter.config import Config
from exporter.readings.snapshot import Snapshot
from exporter.readings.software import TokenOutcome

MOVE = "Fix that, or put the cache elsewhere: export HF_HOME=/a/large/local/folder"
LOG_IN = "Make a read token in your Hugging Face settings, and run: hf auth login"
LATER = "Try again in five minutes. A fleet behind one address shares its quota."
TOKENS: dict[TokenOutcome, tuple[Status, str, str]] = {
    "accepted": ("ok", "The token opens {model}", ""),
    "missing": ("warn", "There is no token, so gated models cannot be fetched", LOG_IN),
    "malformed": ("warn", "The token has spaces or other characters that no token has", LOG_IN),
    "rejected": ("warn", "The token was refused for {model}", LOG_IN),
    "no_licence": (
        "warn",
        "The token's account has no access to {model}",
        "Accept the licence on the model's page, or set doctor.hub_model to a gated model that you use.",
    ),
    "rate_limited": ("unknown", "The token could not be tested, because of the rate limit", LATER),
    "untested": (
        "unknown",
        "The token could not be tested with {model}",
        "Set doctor.hub_model to a gated model. A mirror may lack the auth-check route.",
    ),
}


@check("hf_cache_writable")
def hf_cache_writable(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The Hugging Face cache can be written or created. The daemon looks only at `doctor.hf_cache`."""
    if (store := snapshot.surveys.store) is None:
        return
    name = f"The Hugging Face cache {store.path}".strip()
    if store.failure:
        yield Opinion("unknown", f"{name} could not be examined: {explain(store.failure)}", "Check its mount.")
    elif store.writable is None:
        message = f"{name} belongs to another user, whose right to write it the exporter cannot test"
        yield Opinion("unknown", message, "Run gpunode-exporter doctor as that user.", advisory=True)
    elif store.writable:
        yield Opinion("ok", f"{name} can be written")
    else:
        yield Opinion("error", f"{name} cannot be written: {store.why_not}", MOVE)


@check("disk_space")
def disk_space(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The volume that really holds the Hugging Face cache has `doctor.min_free_gib` free."""
    if (store := snapshot.surveys.store) is None:
        return
    if store.free_bytes is None:
        yield Opinion(
            "unknown", "The free space for the Hugging Face cache is not known", "Check its mount and rights."
        )
        return
    message = f"{size_in_words(store.free_bytes)} is free on {store.volume}, which holds the Hugging Face cache"
    if store.free_bytes < config.doctor.min_free_gib * 2**30:
        yield Opinion("warn", f"Only {message}", "Free some with `hf cache prune`, or set HF_HOME to a larger volume.")
    else:
        yield Opinion("ok", message)


@check("hf_reachable")
def hf_reachable(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The Hub or its mirror answers. It is asked only with `--online` or `doctor.hub`."""
    if (hub := snapshot.surveys.hub) is None:
        return
    yield {
        "reachable": Opinion("ok", f"{hub.endpoint} answered in {(hub.latency_seconds or 0) * 1000:.0f} ms"),
        "offline": Opinion("ok", "Offline mode is set, so the Hub is not asked"),
        "rate_limited": Opinion("unknown", f"{hub.endpoint} is limiting this address's requests (HTTP 429)", LATER),
        "unreachable": Opinion(
            "warn",
            f"{hub.endpoint} cannot be reached: {hub.detail}",
            "Check HTTPS_PROXY and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 if the node is meant to be offline.",
        ),
    }[hub.state]


@check("hf_token")
def hf_token(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The token opens the gated model `doctor.hub_model`."""
    if (hub := snapshot.surveys.hub) is None or hub.state == "offline":
        return
    if hub.state == "unreachable":
        yield Opinion("unknown", "The token could not be tested without the Hub", "See the check hf_reachable.")
        return
    status, message, suggestion = TOKENS[hub.token]
    detail = f": {hub.detail}" if hub.detail and status != "ok" else ""
    yield Opinion(status, message.format(model=config.doctor.hub_model) + detail, suggestion)


CHECKS = (hf_cache_writable, disk_space, hf_reachable, hf_token)
