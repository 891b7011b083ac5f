"""Builds the commands that fix each problem of a cache."""

import os
import shlex
from collections.abc import Sequence

from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.readings import FIXED_BY_MOVING, Cache, Problem
from exporter.jit_cache.variables import CUDA_LIMIT_VARIABLE

# Only the cache's user can judge a new place, and this does so when it is run.
MOVE_ALL = 'eval "$(gpunode-exporter jit-cache --env)"'
ASK_THE_USER = "Have the user run gpunode-exporter jit-cache, which names the file and gives the fix."
IF_NOTHING_MOVES = "If --env moves nothing, have the user run gpunode-exporter jit-cache, which examines every entry."
# The tests of ownership keep out a folder that someone else has planted since it was judged.
MOVE_FUNCTION = 'move_cache() { mkdir -p -m 700 "$2" && [ -O "$2" ] && [ ! -L "$2" ] && export "$1=$2${3-}"; }'


def suggestion(caches: Sequence[Cache], problem: Problem) -> str:
    """Returns the fix for a problem of these caches. Several caches share a fix only where it moves them."""
    cache = caches[0]
    if problem in ("disabled", "switch_invalid"):
        kind = KINDS[cache.status.kind]
        # The helper's report does not say which is set.
        every_name = (name for switch in (*kind.switches, *kind.borrowed_switches) for name in switch.names)
        names = cache.details.get(problem) or " ".join(every_name)
        return _lines(f"unset {names}", f"UnsetEnvironment={names}")
    if problem.startswith("maxsize"):
        return _lines(f"export {CUDA_LIMIT_VARIABLE}={1 << 30}", f"Environment={CUDA_LIMIT_VARIABLE}={1 << 30}")
    if problem == "stale_lock":
        if not cache.stale_locks:
            return ASK_THE_USER
        files = " ".join(map(_quoted, cache.stale_locks))
        return f"In a shell:        rm {files}\nFirst be sure that no build is running."
    if problem == "empty_entry" and cache.files_to_remove:
        files = " ".join(map(_quoted, cache.files_to_remove))
        return f"In a shell:        rm -f {files}\nThe next job compiles them again."
    if problem == "empty_entry" and cache.move is None:
        # `--env` examines only part of a large cache, so it may not move this cache.
        return ASK_THE_USER
    if problem == "unwritable" and cache.move is None and cache.origin != "self":
        return f"{_moving(caches)}\n{IF_NOTHING_MOVES}"
    if problem == "no_space":
        return (
            f"{_moving(caches)}\nOr free some space, which is the only fix if the new place is on the same filesystem."
        )
    return _moving(caches)


def suggestion_for_the_daemon(cache: Cache, problem: Problem) -> str:
    """Returns the fix for the daemon's own cache. The packaged unit already puts it where the usual fix would."""
    lines = [suggestion([cache], problem)]
    if problem in FIXED_BY_MOVING:
        lines.append(
            "If the exporter's unit has those lines already, empty that folder. If its filesystem is the cause, "
            f"set {KINDS[cache.status.kind].variable} and ReadWritePaths= to a folder on another local one."
        )
    lines.append("This cache is the exporter's own: make the change where the exporter is started, and restart it.")
    return "\n".join(lines)


def _moving(caches: Sequence[Cache]) -> str:
    folders = [f"%N/{cache.status.kind}" for cache in caches if not KINDS[cache.status.kind].needed_if]
    settings = []
    for cache in caches:
        exports = KINDS[cache.status.kind].exports(f"%C/%N/{cache.status.kind}")
        settings += [f"{name}={value}" for name, value in exports.items()]
    unit = f"Environment={' '.join(settings)}"
    if folders:
        unit = f"CacheDirectory={' '.join(folders)}\n                   {unit}"
    if caches[0].move is None:
        return _lines(MOVE_ALL, unit)
    commands, notes = [], []
    for cache in caches:
        kind, move = KINDS[cache.status.kind], cache.move
        if move and move.has_failed:
            notes.append(f"Set {kind.variable} to a local folder of your own: {'; '.join(move.objections)}.")
        elif move and move.folder:
            file = kind.exports("")[kind.variable]
            commands.append(f"move_cache {kind.variable} {_quoted(move.folder)} {file}".rstrip())
        else:
            commands += [f"export {name}={value}" for name, value in kind.exports("").items()]
    if any(cache.move and cache.move.folder for cache in caches):
        commands.insert(0, MOVE_FUNCTION)
    return "\n".join([_lines("; ".join(commands), unit), *notes])


def _lines(shell: str, unit: str) -> str:
    return f"In a shell:        {shell}\nIn a systemd unit: {unit}" if shell else f"In a systemd unit: {unit}"


def _quoted(path: bytes) -> str:
    """Quotes a path for sh, in characters that a terminal can show."""
    text = os.fsdecode(path)
    if text.isprintable():
        return shlex.quote(text)
    escapes = "".join(f"\\{byte:03o}" for byte in path)
    return f"\"$(printf '{escapes}')\""
