- name: An NVLink goes down and comes back
  timeline:
    - set: {gpu: 0, links.7.up: false}
    - read: 2
    - expect: {verdict: drain, findings: {link_down: 0}, reason: "1 of 18 NVLink links down: port 7"}
    - set: {gpu: 0, links.7.up: true}
    - read: 2
    - expect: {verdict: healthy, ended: {link_down: cleared}}

- name: Every NVLink is down from the start, which only the siblings show
  node: {running: false}
  timeline:
    - set: {gpu: 2, links.all.up: false}
    - start
    - expect: {verdict: drain, findings: {link_down: 2}, reason: 18 of 18}

- name: A PCIe card with no bridge has idle links
  node: {running: false}
  timeline:
    - set: {gpu: all, identity.model: NVIDIA H100 PCIe}
    - set: {gpu: 3, links.all.up: false}
    - start
    - read: 3
    - expect: healthy

- name: An XGMI link that is down names its far end
  node: {model: mi300x}
  timeline:
    - set: {gpu: 0, links.2.up: false}
    - read: 2
    - expect: {verdict: drain, findings: {link_down: 0}, reason: "port 2 to 0000:30:00.0"}

- name: XGMI errors
  node: {model: mi300x}
  timeline:
    - set: {gpu: 2, ecc_errors_total.xgmi_wafl.corrected: 10}
    - read: 3
    - expect: {verdict: watch, findings: {xgmi_corrected_rising: 2}}
    - set: {gpu: 1, ecc_errors_total.xgmi_wafl.uncorrected: 1}
    - read: 2
    - expect: {verdict: drain, findings: {xgmi_uncorrectable: 1, xgmi_corrected_rising: 2}}
    - reboot
    - read: 2
    - expect: healthy

- name: Rising NVLink and PCIe errors are watched until they have been quiet
  timeline:
    - set: {gpu: 0, links.3.errors_total.crc: 100}
    - read: 3
    - expect: {verdict: watch, findings: {link_errors_rising: 0}, reason: 100 errors on NVLink 3}
    - set: {gpu: 1, links.4.errors_total.recovery: 1}
    - set: {gpu: 2, pcie_errors_total.replay: 80}
    - wait: 6h
    - expect: {verdict: watch, findings: {link_errors_rising: 0, link_recovering: 1, pcie_replays_rising: 2}}
    - wait: 30m
    - expect: healthy

- name: Replays from before the exporter started, and a generation that drops at idle, are healthy
  node: {running: false}
  timeline:
    - set: {gpu: 0, pcie_errors_total.replay: 5000, pcie_generation: 1}
    - start
    - wait: 1h
    - expect: healthy

- name: A PCIe link at half of its siblings' width
  timeline:
    - set: {gpu: 1, pcie_width_lanes: 8}
    - read: 2
    - expect: {verdict: drain, findings: {pcie_narrow: 1}, reason: "x8, while 3 other GPUs have x16"}
    - set: {gpu: 1, pcie_width_lanes: 16}
    - reboot
    - read: 2
    - expect: healthy

- name: Cloud cards that all run at half width are healthy
  timeline:
    - set: {gpu: all, pcie_width_lanes: 8}
    - read: 3
    - expect: healthy

- name: The fabric is slow to be joined, and then unhealthy
  timeline:
    - set: {gpu: 0, fabric_state: in_progress}
    - wait: 4m
    - expect: healthy
    - wait: 2m
    - expect: {verdict: watch, findings: {fabric_not_joined: 0}, reason: in progress}
    - set: {gpu: 0, fabric_state: completed, fabric_health: unhealthy}
    - read: 3
    - expect: {verdict: drain, findings: {fabric_unhealthy: 0}, reason: unhealthy}
    - set: {gpu: 0, fabric_health: healthy}
    - read: 2
    - expect: healthy

- name: A link that comes back down within a window takes a whole clean window
  timeline:
    - set: {gpu: 0, links.7.up: false}
    - read: 2
    - set: {gpu: 0, links.7.up: true}
    - read
    - expect: {verdict: drain, findings: {link_down: 0}}
    - read
    - expect: healthy
    - set: {gpu: 0, links.7.up: false}
    - read: 2
    - set: {gpu: 0, links.7.up: true}
    - wait: 9m
    - expect: {verdict: drain, findings: {link_down: 0}}
    - wait: 2m
    - expect: healthy

- name: Links that vanish are down, and a passing error says nothing either way
  timeline:
    - set: {gpu: 0, links.16: null, links.17: null}
    - set: {gpu: 1, links.all: null}
    - set: {gpu: 2, links.all: null, gaps.links: {reason: error}}
    - read: 2
    - expect: {verdict: drain, findings: {link_down: [0, 1]}, reason: "0000:20:00.0 (serial SERIAL2): 18 of 18"}
    - set: {gpu: 1, gaps.links: {reason: error}}
    - wait: 1h
    - expect: {verdict: drain, findings: {link_down: [0, 1]}}

- name: It is no cure that the siblings lose the same links or lanes, even after a reboot
  timeline:
    - set: {gpu: 0, links.0.up: false}
    - set: {gpu: 1, pcie_width_lanes: 8}
    - read: 2
    - stop
    - set: {gpu: all, links.0.up: false, pcie_width_lanes: 8}
    - reboot
    - start
    - wait: 1h
    - expect: {verdict: drain, findings: {link_down: 0, pcie_narrow: 1}}

- name: MIG on one GPU idles its peers' links to it, and any further link still drains
  node: {gpus: 3}
  timeline:
    - set: {gpu: [1, 2], links.0.peer: <gpu0>, links.1.peer: <gpu0>}
    - set: {gpu: 1, links.2.peer: <gpu2>}
    - set: {gpu: 2, links.2.peer: <gpu1>}
    - read
    - set: {gpu: 0, mig_enabled: true, links.all.up: false}
    - set: {gpu: [1, 2], links.0.up: false, links.1.up: false, links.0.peer: "", links.1.peer: ""}
    - read: 3
    - restart
    - read: 3
    - expect: healthy
    - set: {gpu: [1, 2], links.2.up: false}
    - read: 2
    - expect: {verdict: drain, findings: {link_down: [1, 2]}}

- name: Half of a V100 mesh has uneven links, and is held against its own past alone
  node: {running: false}
  timeline:
    - set: {gpu: all, identity.model: Tesla V100-SXM2-16GB, identity.compute_capability: [7, 0], links.0.up: false}
    - set: {gpu: [0, 1], links.1.up: false, links.2.peer: <gpu2>}
    - set: {gpu: [2, 3], links.2.peer: <gpu0>}
    - start
    - read: 3
    - expect: healthy
    - set: {gpu: 3, links.5.up: false}
    - read: 2
    - expect: {verdict: drain, findings: {link_down: 3}}

- name: From Ampere on, wired GPUs have as many links as their siblings
  node: {running: false}
  timeline:
    - set: {gpu: all, identity.model: NVIDIA A100-SXM4-80GB, identity.compute_capability: [8, 0]}
    - set: {gpu: [0, 1], links.1.up: false, links.2.peer: <gpu2>}
    - start
    - expect: {verdict: drain, findings: {link_down: [0, 1]}}

- name: An XGMI link that never trained is missing from the map of both of its GPUs
  node: {model: mi300x, gpus: 8, running: false}
  timeline:
    - set: {gpu: [0, 1], links.1: null}
    - start
    - expect: {verdict: drain, findings: {link_down: [0, 1]}, reason: 1 of 7 XGMI}

- name: A virtual function sees no link state
  node: {model: mi300x, running: false}
  timeline:
    - set: {gpu: 0, links.all.up: null, gaps.link_state: {reason: unsupported}}
    - start
    - read: 3
    - expect: healthy

- name: Eight cards from before Ampere may have different bridges
  node: {gpus: 8, running: false}
  timeline:
    - set: {gpu: all, identity.model: Quadro GV100, identity.compute_capability: [7, 0]}
    - set: {gpu: 0, links.0.up: false, links.1.peer: <gpu1>}
    - set: {gpu: 1, links.0.up: false, links.1.peer: <gpu0>}
    - start
    - read: 3
    - expect: healthy

- name: A high bit error rate and rising C2C errors are only watched, and a failure to read them leaves the verdict known
  timeline:
    - set: {gpu: all, worst_link_bit_error_ratio: 1.0e-12, c2c_errors_total.replay: 5000}
    - read: 3
    - expect: healthy
    - set: {gpu: 2, worst_link_bit_error_ratio: null, gaps.link_bit_errors: {reason: error}, gaps.c2c_errors: {reason: error}}
    - wait: 20m
    - expect: healthy
    - set: {gpu: 0, worst_link_bit_error_ratio: 3.0e-7}
    - set: {gpu: 1, c2c_errors_total.replay: 900000}
    - read: 3
    - expect: {verdict: watch, findings: {link_bit_errors: 0, c2c_errors_rising: 1}}
    - set: {gpu: 0, worst_link_bit_error_ratio: 0.0}
    - wait: 7h
    - expect: healthy
