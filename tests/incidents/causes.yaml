- name: A hung GPU leads the reason, though its peers' links went first
  node: {model: mi300x}
  timeline:
    - set: {gpu: [0, 1, 2], links.3.up: false}
    - read: 2
    - fail: {gpu: 3, reason: timeout, call: gpu_metrics}
    - read
    - expect: {verdict: drain, findings: {link_down: [0, 1, 2], gpu_slow: 3}, reason: "GPU 0000:40:00.0 cannot be read"}
    - wait: 2m
    - expect:
        verdict: drain
        findings: {link_down: [0, 1, 2], gpu_slow: 3, gpu_unresponsive: 3}
        reason: "gpu_unresponsive: GPU 0000:40:00.0"

- name: The GPU that has lost the most links leads its peers
  node: {model: mi300x}
  timeline:
    - set: {gpu: [0, 1, 2], links.3.up: false}
    - set: {gpu: 3, links.all.up: false}
    - read: 2
    - expect: {verdict: drain, findings: {link_down: all}, reason: "link_down: GPU 0000:40:00.0"}

- name: An Xid leads the request for a reboot that follows on every GPU, and the action is the worst of all
  node: {gpus: 3}
  timeline:
    - set: {gpu: all, recovery_action: reboot_node}
    - kernel: "NVRM: Xid (PCI:<slot0>): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
    - read: 2
    - kernel: "NVRM: Xid (PCI:<slot2>): 119, timeout"
    - read
    - expect:
        verdict: reboot
        findings: {xid_serious: [0, 2], recovery_action: all}
        reason: "xid_serious: GPU 0000:30:00.0 (serial SERIAL3): Xid 119"

- name: The first Xid leads the evidence, and the worst gives the action
  timeline:
    - kernel: "NVRM: Xid (PCI:<slot0>): 119, timeout"
    - read
    - kernel: "NVRM: Xid (PCI:<slot0>): 79, GPU has fallen off the bus."
    - unplug: 0
    - read: 2
    - expect:
        verdict: reboot
        findings: {xid_serious: 0, gpu_missing: 0}
        reason: "Xid 119 (GSP timeout), then Xid 79"

- name: The GPU whose boot error stopped the whole hive leads the reason, until the hive starts
  node: {model: mi300x, gpus: 8, running: false}
  timeline:
    - unbind: all
    - kernel: |
        amdgpu <gpu0>: amdgpu: socket: 0, aid: 1, fw_status: 0xe6985b2d, xgmi link training failed
        amdgpu <gpu0>: amdgpu: Fatal error during GPU init
        amdgpu <gpu1>: amdgpu: Fatal error during GPU init
        amdgpu <gpu2>: amdgpu: Fatal error during GPU init
        amdgpu <gpu3>: amdgpu: socket: 2, aid: 0, fw_status: 0xe6985b2d, firmware load failed at boot time
        amdgpu <gpu3>: amdgpu: Fatal error during GPU init
        amdgpu <gpu4>: amdgpu: Fatal error during GPU init
        amdgpu <gpu5>: amdgpu: Fatal error during GPU init
        amdgpu <gpu6>: amdgpu: Fatal error during GPU init
        amdgpu <gpu7>: amdgpu: Fatal error during GPU init
    - skip: 3d
    - start
    - wait: 2m
    - expect:
        verdict: reboot
        findings: {fatal_error_logged: [0, 3], gpu_unresponsive: all}
        reason: 'fatal_error_logged: GPU 0000:40:00.0: the kernel logged the boot error "firmware load failed at boot time"'
    - stop
    - reboot
    - bind: all
    - start
    - read: 2
    - expect: healthy
