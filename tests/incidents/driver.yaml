- name: A fabric that CUDA cannot join drains until CUDA starts
  node: {gpus: 2}
  timeline:
    - set: {gpu: all, fabric_state: in_progress}
    - cuda: system_not_ready
    - wait: 4m
    - expect: unknown
    - wait: 2m
    - expect: {verdict: drain, findings: {fabric_not_joined: all}}
    - cuda: stub_library
    - set: {gpu: all, fabric_state: completed}
    - wait: 1h
    - expect: {verdict: drain, findings: {fabric_not_joined: all}}
    - cuda: ok
    - read: 2
    - expect: healthy

- name: Before Hopper, only cuInit shows that the fabric manager is down. A host can switch the finding off
  timeline:
    - set: {gpu: all, fabric_state: null, fabric_health: null, gaps.fabric: {reason: unsupported}}
    - cuda: system_not_ready
    - wait: 6m
    - expect: {verdict: drain, findings: {fabric_not_joined: all}}
    - config: {health: {actions: {fabric_not_joined: none}}}
    - read
    - expect: healthy

- name: libcuda and the kernel module differ. The errors that may be the exporter's own drain nothing
  timeline:
    - cuda: stub_library
    - wait: 1h
    - cuda: compat_not_supported
    - wait: 1h
    - expect: {verdict: unknown, reason: "it is not known whether CUDA starts: compat_not_supported"}
    - cuda: driver_mismatch
    - wait: 90s
    - expect: {verdict: reboot, findings: {cuda_unusable: node}}
    - cuda: ok
    - reboot
    - read
    - expect: healthy

- name: NVML's code 16 is itself a request for a reset
  timeline:
    - fail: {gpu: 0, reason: reset_required}
    - read: 2
    - expect: {verdict: reset, findings: {recovery_action: 0}}
    - wait: 1h
    - expect: {verdict: reset, findings: {recovery_action: 0}}

- name: A dead IMEX daemon and a wait for peer traffic are watched, and an unknown request drains
  timeline:
    - set: {gpu: 0, recovery_action: recover_imex_domain}
    - set: {gpu: 1, recovery_action: drain_p2p}
    - read: 3
    - expect: {verdict: watch, findings: {recovery_action: [0, 1]}}
    - set: {gpu: 1, recovery_action: other}
    - read: 2
    - expect: {verdict: drain, findings: {recovery_action: [0, 1]}}
    - set: {gpu: 1, recovery_action: drain_p2p}
    - read
    - expect: {verdict: drain, findings: {recovery_action: [0, 1]}}
    - read
    - expect: {verdict: watch, findings: {recovery_action: [0, 1]}}

- name: After the reboot that ends a drain, the node is not healthy until CUDA has started
  timeline:
    - set: {gpu: all, fabric_state: null, fabric_health: null}
    - kernel: "NVRM: Xid (PCI:<slot0>): 79, GPU has fallen off the bus."
    - cuda: untried
    - reboot
    - expect: {verdict: unknown, reason: that CUDA starts}
    - cuda: system_not_ready
    - read
    - expect: unknown
    - cuda: ok
    - read
    - expect: healthy

- name: A fatal error of the unified-memory driver names no GPU
  timeline:
    - kernel: "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."
    - read
    - expect: {verdict: reboot, findings: {fatal_error_on_node: node}}

- name: The driver's refusal for want of a reset names no GPU, and its other assertions are harmless
  timeline:
    - kernel: |
        NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051) returned from status @ mem_desc.c:1359
        NVRM: nvAssertFailedNoLog: Assertion failed: 0 @ kernel_gsp.c:1446
    - read
    - expect: healthy
    - kernel: "NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from status @ kernel_channel.c:2827"
    - wait: 1d
    - expect: {verdict: reset, findings: {fatal_error_on_node: node}, reason: a GPU needs a reset}
    - reset_command: 0
    - read: 2
    - expect: {verdict: reset, findings: {fatal_error_on_node: node}}
    - reset_command: all
    - read: 2
    - expect: healthy

- name: Any error of cuInit that lasts drains the node, and only a good start clears it
  timeline:
    - cuda: not_initialized
    - wait: 45s
    - expect: unknown
    - wait: 45s
    - expect: {verdict: drain, findings: {cuda_unusable: node}, reason: not_initialized}
    - cuda: stub_library
    - wait: 1h
    - set: {gpu: all, mig_enabled: true}
    - wait: 1h
    - expect: {verdict: drain, findings: {cuda_unusable: node}}
    - cuda: ok
    - read: 2
    - expect: healthy

- name: Whatever cuInit gives while the fabric comes up after a boot drains nothing
  timeline:
    - set: {gpu: all, fabric_state: in_progress}
    - cuda: not_initialized
    - reboot
    - wait: 4m
    - expect: unknown
    - set: {gpu: all, fabric_state: completed}
    - read
    - cuda: ok
    - read: 2
    - expect: {verdict: healthy, drained: false}

- name: CUDA is not there to test while every GPU has MIG on and no instance
  node: {gpus: 2, running: false}
  timeline:
    - set: {gpu: all, mig_enabled: true, links.all.up: false}
    - cuda: no_device
    - start
    - wait: 1h
    - expect: healthy
    - set: {gpu: 0, partitions: [{id: 1}]}
    - wait: 1h
    - expect: {verdict: unknown, reason: no MIG instance that the exporter may open}
    - cuda: not_initialized
    - wait: 90s
    - expect: {verdict: drain, findings: {cuda_unusable: node}}

- name: A vGPU host has no CUDA of its own
  timeline:
    - set: {gpu: all, hosts_vgpus: true}
    - cuda: no_device
    - wait: 1h
    - cuda: system_not_ready
    - wait: 1h
    - expect: healthy

- name: A lost GPU that makes cuInit fail is one finding
  timeline:
    - fail: {gpu: 1, reason: lost}
    - cuda: not_initialized
    - wait: 1h
    - expect: {verdict: reboot, findings: {gpu_missing: 1}}

- name: The driver's request for a reset is put down to the GPU that needs one, so resetting that GPU is enough
  timeline:
    - kernel: |
        NVRM: Xid (PCI:<slot1>): 119, pid=1, name=python, Timeout after 45s
        NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from status @ kernel_channel.c:2827
    - read
    - expect: {verdict: reset, findings: {xid_serious: 1}}
    - reset_command: 1
    - expect: healthy
    - kernel: "NVRM nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from status @ kernel_channel.c:2827"
    - read
    - expect: {verdict: reset, findings: {fatal_error_on_node: node}}

- name: A board of NVSwitches that starts with seven GPUs is watched
  node: {gpus: 7, data_path: true}
  timeline:
    - read: 2
    - expect: {verdict: watch, findings: {gpus_too_few: node}, reason: 7 of the 8 GPUs}

- name: So is a board of seven MI300X
  node: {model: mi300x, gpus: 7}
  timeline:
    - read: 2
    - expect: {verdict: watch, findings: {gpus_too_few: node}}

- name: Seven GPUs on a board are healthy if that is the expected count
  node: {model: mi300x, gpus: 7}
  config: {health: {expected_gpus: 7}}
  timeline:
    - read: 2
    - expect: healthy
