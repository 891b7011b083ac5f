"""A person who does what each finding's printed next step says, and knows nothing of the rules."""

import re

from exporter.base.actions import takes_out_of_service
from exporter.health.rules import RULES
from tests.simulator.hardware import GPUS
from tests.simulator.judge import STUCK_FINDING, WrongVerdict
from tests.simulator.kinds import WINDOW_SECONDS

# The words of a next step, and the things that they tell a person to do. Any one is enough.
READINGS_OF_ADVICE = {
    r"the subnet manager is down.*replace the cable": ("mend the fabric and recable",),
    r"reseat the cable.*Then run gpunode-exporter ack": ("recable and ack",),
    r"reseat the cable": ("recable",),
    r"reboot it\. If the card is still missing, reseat": ("reboot", "refit"),
    r"Check the (fans|BMC.*power supplies).*run a load": ("mend and load", "mend and ack"),
    r"Fix the fans.*ack": ("mend and ack",),
    r"memory test": ("memory test",),
    r"have (it|the GPU) replaced.*shows no serial number, run gpunode-exporter ack": ("swap and ack",),
    r"have (it|the GPU) replaced": ("swap",),
    r"reboot it or reload amdgpu": ("reboot",),
    r"To put it back in service, run: gpunode-exporter ack": ("ack", "swap"),
    r"gpunode-exporter reset --all, or reboot": ("reset all", "reboot"),
    r"gpunode-exporter reset --all": ("reset all",),
    r"gpunode-exporter reset ADDRESS, or reboot": ("reset", "reboot"),
    r"gpunode-exporter reset ADDRESS": ("reset",),
    r"nvidia-fabricmanager.*or reboot": ("service", "reboot"),
    r"Start nvidia-fabricmanager": ("service",),
    r"and reboot|or reboot": ("reboot",),
}
ROUNDS = 3


def follow_advice(world, choice):
    """Returns the findings whose advice was followed. `choice` picks among the things that one offers."""
    findings = [(gpu, it) for gpu, it in world.open_findings() if takes_out_of_service(it.action)]
    tasks = {}
    for gpu, finding in findings:
        advice = finding.tracking.next_step or RULES[finding.name].next_step
        options = next((it for words, it in READINGS_OF_ADVICE.items() if re.search(words, advice)), None)
        if options is None:
            raise ValueError(f"the simulated operator cannot follow this advice; teach it in {__name__}: {advice}")
        tasks.setdefault(options[choice % len(options)], []).append((gpu, finding))
    # A load or a test comes last, since it needs GPUs that work.
    for task, subjects in sorted(tasks.items(), key=lambda item: item[0].startswith(("mend", "memory"))):
        _carry_out(world, task, subjects)
    return {(it.name, it.gpu, it.since_seconds) for _, it in findings}


def _carry_out(world, task, subjects):
    gpus = sorted({gpu for gpu, _ in subjects if gpu is not None}) or range(GPUS)
    world.idle()
    if task in ("reset", "reset all"):
        world.reset_command(*(gpus if task == "reset" else range(GPUS)))
    elif task == "ack":
        for gpu, finding in subjects:
            world.ack(gpu, finding.name)
    elif task == "reboot":
        world.reboot()
    elif task in ("swap", "swap and ack"):
        for gpu in gpus:
            world.swap(gpu)
        for gpu, finding in subjects:
            if task == "swap and ack" and not finding.serial:
                world.ack(gpu, finding.name)
    elif task == "refit":
        world.refit()
    elif task in ("service", "recable", "mend the fabric and recable"):
        for remedy in task.split(" and "):
            world.repair(remedy)
    elif task == "mend and load":
        world.repair("mend")
        world.test_under_load()
        world.read(WINDOW_SECONDS // world.site.interval_seconds)
    elif task in ("mend and ack", "recable and ack"):
        world.repair(task.removesuffix(" and ack"))
        for gpu, finding in subjects:
            world.ack(gpu, finding.name)
    elif task == "memory test":
        for gpu, finding in subjects:
            if not any(gpu in fault.gpus and fault.kind.rates_under_load for fault in world.faults):
                world.ack(gpu, finding.name)


def see_it_through(world, choice):
    """Ends an incident: follows the advice until the node is well and in service, and then finds what is left."""
    world.calm_down()
    world.start()
    world.resume()
    for attempt in range(3 * ROUNDS):
        world.load()
        world.read(2)
        while world.judge.awaits_drain:
            world.read()
        if not world.node.slurm.is_drained:
            if not world.faults:
                return
            for fault in world.faults:
                world.judge.count_unnoticed(fault)
            _call_an_engineer(world)
        elif world.faults and (attempt >= ROUNDS or world.node.slurm.is_unproved or world.node.slurm.has_failed):
            _call_an_engineer(world)
        else:
            _follow_and_wait(world, choice + attempt)
    raise WrongVerdict(STUCK_FINDING, "the node never came back")


def _follow_and_wait(world, choice):
    was_well = not world.faults
    followed = follow_advice(world, choice)
    if world.faults:
        return
    # A finding that had come back takes a whole clean window to end.
    for _ in range(WINDOW_SECONDS // world.site.interval_seconds + 3):
        if not world.node.slurm.is_drained or world.node.slurm.is_unproved:
            break
        if world.node.slurm.has_failed:
            world.retest()
        world.read()
    for _, finding in world.open_findings():
        if (finding.name, finding.gpu, finding.since_seconds) in followed and takes_out_of_service(finding.action):
            raise WrongVerdict(STUCK_FINDING, finding.name)
    world.judge.counts["advice that worked"] += bool(followed) and not was_well
    if world.node.slurm.is_unproved:
        if not world.judge.has_lost_state:
            raise WrongVerdict(STUCK_FINDING, "the hook holds the drain")
        world.judge.counts["drains lifted by hand after a lost state file"] += 1
        world.undrain()


def _call_an_engineer(world):
    """Somebody finds the real cause, and does what cures it."""
    for fault in world.faults:
        if fault not in world.troubles:
            continue
        remedy = fault.kind.cures[-1]
        if remedy == "swap":
            world.swap(fault.gpus[0])
        elif remedy == "reboot":
            world.reboot()
        elif remedy == "refit":
            world.refit()
        else:
            world.repair(remedy)
