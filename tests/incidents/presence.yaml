- name: A hung GPU is unknown at first, and then drained until it answers
  timeline:
    - fail: {gpu: 0, reason: timeout, call: nvmlDeviceGetPowerUsage}
    - read
    - expect: {verdict: unknown, findings: {gpu_slow: 0}}
    - wait: 75s
    - expect: {verdict: drain, findings: {gpu_unresponsive: 0, gpu_slow: 0}}
    - answer: 0
    - read: 2
    - expect: {verdict: watch, findings: {gpu_slow: 0}}
    - wait: 6h1m
    - expect: healthy

- name: A lost GPU stays missing through restarts, until it is back or written off
  timeline:
    - fail: {gpu: 1, reason: lost}
    - read: 2
    - expect: {verdict: reboot, findings: {gpu_missing: 1}, reason: SERIAL2}
    - answer: 1
    - read: 2
    - expect: healthy
    - stop
    - unplug: 1
    - reboot
    - start
    - expect: {verdict: reboot, findings: {gpu_missing: 1}, reason: SERIAL2}
    - ack_removed: 1
    - expect: {verdict: healthy, reason: 3 GPUs}
    - config: {health: {expected_gpus: 4}}
    - read: 2
    - expect: {verdict: drain, findings: {gpus_too_few: node}, reason: 3 of 4}
    - config: {health: {expected_gpus: 3}}
    - read: 2
    - expect: healthy

- name: An exporter that loses its rights drains nothing
  timeline:
    - fail: {gpu: all, reason: no_permission}
    - wait: 1h
    - expect: unknown

- name: The driver asks for a reboot
  timeline:
    - set: {gpu: 2, recovery_action: reboot_node}
    - read: 2
    - expect: {verdict: reboot, findings: {recovery_action: 2}, reason: requests a reboot of the node}
    - set: {gpu: 2, recovery_action: none}
    - reboot
    - read: 2
    - expect: healthy

- name: A GPU that the driver could not start, until it gives a reading. The line blames no GPU that reads well
  node: {running: false}
  timeline:
    - kernel: |
        NVRM: GPU <gpu1>: RmInitAdapter failed! (0x24:0x72:1568)
        NVRM: GPU <gpu2>: RmInitAdapter failed! (0x24:0x72:1568)
    - fail: {gpu: 1, reason: not_found}
    - wait: 3d
    - start
    - expect: {verdict: reboot, findings: {gpu_start_failed: 1}}
    - reboot
    - wait: 1h
    - expect: {verdict: reboot, findings: {gpu_start_failed: 1}}
    - answer: 1
    - read: 2
    - expect: healthy

- name: A container that was given only some GPUs is not drained, unless the config expects more
  node: {running: false}
  timeline:
    - fail: {gpu: [2, 3], reason: not_found}
    - start
    - config: {health: {expected_gpus: 2}}
    - wait: 1h
    - expect: unknown
    - config: {health: {expected_gpus: 4}}
    - wait: 90s
    - expect: {verdict: drain, findings: {gpu_unresponsive: [2, 3]}}

- name: Every GPU fails alike while the library works, and only a good reading ends that
  timeline:
    - fail: {gpu: 0, reason: error}
    - wait: 90s
    - expect: {verdict: drain, findings: {gpu_unresponsive: 0}}
    - fail: {gpu: all, reason: error}
    - wait: 90s
    - expect: {verdict: drain, findings: {gpu_unresponsive: all}}
    - fail: {gpu: all, reason: no_permission, origin: library}
    - restart
    - wait: 1d
    - expect: {verdict: drain, findings: {gpu_unresponsive: all}}
    - answer: all
    - read: 2
    - expect: healthy

- name: A hive's reset that ends within the threshold drains nothing
  node: {model: mi300x}
  timeline:
    - fail: {gpu: all, reason: error}
    - wait: 45s
    - expect: unknown
    - answer: all
    - read
    - expect: healthy

- name: Trouble that may be the exporter's own drains nothing, even with a count to expect
  config: {health: {expected_gpus: 4}}
  timeline:
    - fail: {gpu: all, reason: error, origin: library}
    - wait: 1h
    - fail: {gpu: all, reason: no_library, origin: library}
    - wait: 1h
    - fail: {gpu: all, reason: version_mismatch, origin: exporter}
    - wait: 1h
    - fail: {gpu: all, reason: timeout, origin: exporter}
    - wait: 1h
    - answer: all
    - fail: {gpu: 0, reason: error, origin: exporter, detail: its worker cannot start a thread}
    - wait: 1h
    - expect: unknown

- name: The library and the kernel module differ
  timeline:
    - fail: {gpu: all, reason: version_mismatch, origin: library}
    - wait: 45s
    - expect: unknown
    - wait: 45s
    - expect: {verdict: reboot, findings: {gpu_unresponsive: all}}

- name: A GPU that keeps failing, and answers now and then, adds up. So does a flag that flickers
  timeline:
    - fail: {gpu: 0, reason: error}
    - set: {gpu: 1, repair_pending.row_remap: true}
    - read
    - set: {gpu: 1, repair_pending.row_remap: false}
    - read
    - answer: 0
    - read
    - expect: healthy
    - fail: {gpu: 0, reason: error}
    - set: {gpu: 1, repair_pending.row_remap: true}
    - read
    - set: {gpu: 1, repair_pending.row_remap: false}
    - read
    - answer: 0
    - read
    - expect: healthy
    - fail: {gpu: 0, reason: error}
    - set: {gpu: 1, repair_pending.row_remap: true}
    - read
    - set: {gpu: 1, repair_pending.row_remap: false}
    - read
    - answer: 0
    - wait: 9m
    - expect: {verdict: reset, findings: {gpu_unresponsive: 0, repair_pending: 1}}
    - wait: 2m
    - expect: healthy

- name: A fault with no clean reading just before it is not called healthy
  timeline:
    - fail: {gpu: all, reason: timeout, origin: exporter}
    - restart
    - answer: all
    - set: {gpu: 0, ecc_errors_total.dram.uncorrected: 1}
    - read
    - expect: {verdict: unknown, reason: "not yet confirmed: ecc_uncorrectable"}
    - read
    - expect: {verdict: reset, findings: {ecc_uncorrectable: 0}}

- name: A GPU that has left the bus is missing, though the driver still answers for it
  timeline:
    - unplug: 2
    - read: 2
    - expect: {verdict: reboot, findings: {gpu_missing: 2}}

- name: A driver that is always late is alive, and its late readings are judged
  timeline:
    - fail: {gpu: all, reason: timeout, origin: slowness, late: true}
    - wait: 1h
    - expect: healthy
    - set: {gpu: 1, ecc_errors_total.dram.uncorrected: 1}
    - read: 2
    - expect: {verdict: reset, findings: {ecc_uncorrectable: 1}}

- name: A driver that makes progress and has yet to answer is unknown
  timeline:
    - fail: {gpu: 0, reason: timeout, origin: slowness}
    - wait: 5m
    - expect: {verdict: unknown, findings: {gpu_slow: 0}}

- name: A card with no driver drains only with a sign that it should have one
  node: {model: mi300x, running: false}
  timeline:
    - set: {gpu: all, links.all: null}
    - unbind: [1, 2, 3]
    - set: {gpu: 2, device_id: 2}
    - set: {gpu: 3, device_id: 3}
    - kernel: "amdgpu <gpu2>: amdgpu: Fatal error during GPU init"
    - wait: 3d
    - start
    - wait: 45s
    - expect: unknown
    - wait: 45s
    - expect: {verdict: drain, findings: {gpu_unresponsive: [1, 2]}}
    - config: {health: {expected_gpus: 4}}
    - wait: 90s
    - expect: {verdict: drain, findings: {gpu_unresponsive: [1, 2, 3]}}

- name: An integrated GPU does not make up for a lost card
  config: {health: {expected_gpus: 4}}
  node: {running: false}
  timeline:
    - set: {gpu: 0, identity.is_integrated: true}
    - start
    - expect: {verdict: drain, findings: {gpus_too_few: node}, reason: 3 of 4}

- name: A driver that answers "unsupported" to everything has not shown a cure
  timeline:
    - set: {gpu: 0, recovery_action: reset_gpu}
    - read: 2
    - set: {gpu: 0, recovery_action: null, memory: null, utilization_ratio.compute: null}
    - wait: 1h
    - expect: {verdict: reset, findings: {recovery_action: 0}}
    - ack
    - expect: {verdict: unknown, reason: reports nothing}
