"""The actions that a finding can call for, from the mildest to the most severe."""

from typing import Literal, get_args

Action = Literal["none", "watch", "drain", "reset", "reboot", "replace"]
ACTIONS: tuple[Action, ...] = get_args(Action)
OUT_OF_SERVICE = frozenset(ACTIONS[ACTIONS.index("drain") :])


def worst(*actions: Action) -> Action:
    return max(actions, key=ACTIONS.index, default="none")


def takes_out_of_service(action: Action) -> bool:
    return action in OUT_OF_SERVICE
