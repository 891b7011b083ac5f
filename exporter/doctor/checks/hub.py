"""Whether models can be fetched and stored."""

from collections.abc import Iterator

from exporter.base.records import explain
from exporter.base.units import size_in_words
from exporter.config import Config
from exporter.core.check import CheckResult, Status, check
from exporter.core.snapshot import Snapshot
from exporter.doctor.readings import Hub, ModelStore, TokenOutcome

MOVE = "Fix that, or put the cache elsewhere: export HF_HOME=/a/large/local/folder"
LOG_IN = "Make a read token in your Hugging Face settings, and run: hf auth login"
LATER = "Try again in five minutes. A fleet behind one address shares its quota."
TOKENS: dict[TokenOutcome, tuple[Status, str, str]] = {
    "accepted": ("ok", "The token gives access to {model}", ""),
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
def hf_cache_writable(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The Hugging Face cache can be written or created. The daemon looks only at `doctor.hf_cache`."""
    if (store := snapshot.find(ModelStore)) is None:
        return
    name = f"The Hugging Face cache {store.path}".strip()
    if store.failure:
        yield CheckResult.of("unknown", f"{name} could not be examined: {explain(store.failure)}", "Check its mount.")
    elif store.writable is None:
        message = f"{name} belongs to another user, and the exporter cannot test that user's permissions"
        yield CheckResult.of("unknown", message, "Run gpunode-exporter doctor as that user.", advisory=True)
    elif store.writable:
        yield CheckResult.of("ok", f"{name} can be written")
    else:
        yield CheckResult.of("error", f"{name} cannot be written: {store.why_not}", MOVE)


@check("disk_space")
def disk_space(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The volume that really holds the Hugging Face cache has `doctor.min_free_gib` free."""
    if (store := snapshot.find(ModelStore)) is None:
        return
    if store.free_bytes is None:
        yield CheckResult.of(
            "unknown", "The free space for the Hugging Face cache is not known", "Check its mount and permissions."
        )
        return
    message = f"{size_in_words(store.free_bytes)} is free on {store.volume}, which holds the Hugging Face cache"
    if store.free_bytes < config.doctor.min_free_gib * 2**30:
        yield CheckResult.of(
            "warn", f"Only {message}", "Free some with `hf cache prune`, or set HF_HOME to a larger volume."
        )
    else:
        yield CheckResult.of("ok", message)


@check("hf_reachable")
def hf_reachable(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The Hub or its mirror answers. It is asked only with `--online` or `doctor.hub`."""
    if (hub := snapshot.find(Hub)) is None:
        return
    if hub.state == "reachable":
        yield CheckResult.of("ok", f"{hub.endpoint} answered in {(hub.latency_seconds or 0) * 1000:.0f} ms")
    elif hub.state == "offline":
        yield CheckResult.of("ok", "Offline mode is set, so the Hub is not asked")
    elif hub.state == "rate_limited":
        yield CheckResult.of("unknown", f"{hub.endpoint} is limiting this address's requests (HTTP 429)", LATER)
    else:
        suggestion = "Check HTTPS_PROXY and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 if the node is meant to be offline."
        yield CheckResult.of("warn", f"{hub.endpoint} cannot be reached: {hub.detail}", suggestion)


@check("hf_token")
def hf_token(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The Hugging Face token gives access to the gated model `doctor.hub_model`."""
    if (hub := snapshot.find(Hub)) is None or hub.state == "offline":
        return
    if hub.state == "unreachable":
        yield CheckResult.of("unknown", "The token could not be tested without the Hub", "See the check hf_reachable.")
        return
    status, message, suggestion = TOKENS[hub.token]
    detail = f": {hub.detail}" if hub.detail and status != "ok" else ""
    yield CheckResult.of(status, message.format(model=config.doctor.hub_model) + detail, suggestion)


CHECKS = (hf_cache_writable, disk_space, hf_reachable, hf_token)
