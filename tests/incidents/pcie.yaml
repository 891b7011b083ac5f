- name: A fatal error on a GPU calls for a reboot, and a reset will not do
  node: &node {gpus: 8, data_path: true}
  timeline:
    - path: {at: gpu2, aer.fatal: 1}
    - read: 2
    - expect: &fatal {verdict: reboot, findings: {pcie_fatal_error: 2}}
    - pause: 10m
    - reset: 2
    - path: {at: gpu2, aer.fatal: 0}
    - resume
    - wait: 1d
    - expect: *fatal
    - reboot
    - expect: {verdict: healthy, ended: {pcie_fatal_error: reboot}}

- name: A fatal error on a bridge is the node's, and on a storage card is only watched
  node: *node
  timeline:
    - path: {at: storage0, aer.fatal: 1}
    - read: 2
    - expect: {verdict: watch, findings: {pcie_fatal_error: node}}
    - path: {at: root5, aer.fatal: 1}
    - read: 2
    - expect: {verdict: reboot, findings: {pcie_fatal_error: node}, reason: "PCIe bridge 0000:5c:00.0"}
    - ack
    - wait: 1h
    - expect: healthy
    - path: {at: root5, aer.fatal: 2}
    - read: 2
    - expect: {verdict: reboot, findings: {pcie_fatal_error: node}}

- name: Errors that rise are watched, and an old count is nothing
  node: {data_path: true, running: false}
  timeline:
    - path: {at: switch1, aer.corrected: 90000, aer.nonfatal: 7}
    - start
    - path: {at: switch1, aer.corrected: 90040}
    - wait: 20m
    - expect: healthy
    - path: {at: switch1, aer.corrected: 95000}
    - read: 2
    - expect: {verdict: watch, findings: {pcie_errors_rising: node}, reason: "4960 corrected PCIe errors on PCIe bridge 0000:1d:00.0"}
    - wait: 7h
    - expect: healthy
    - path: {at: gpu0, aer.nonfatal: 1}
    - read: 2
    - expect: {verdict: watch, findings: {pcie_errors_rising: node}, reason: "GPU 0000:10:00.0"}

- name: One switch's uplink is at half width, and it is no cure that the others follow
  node: *node
  timeline:
    - path: {at: switch2, lanes: 8}
    - read: 2
    - expect: &narrow {verdict: drain, findings: {pcie_path_narrow: node}, reason: "from 0000:2c:00.0 to PCIe bridge 0000:2d:00.0 is x8"}
    - path: {at: switch2, lanes: null}
    - wait: 1h
    - expect: *narrow
    - path: {at: switches, lanes: 8}
    - reboot
    - wait: 1h
    - expect: {verdict: drain, findings: {pcie_path_narrow: node}}
    - path: {at: switches, lanes: 16}
    - reboot
    - read
    - expect: healthy

- name: Slots that are all wired alike, a narrow storage card and an idle GPU are healthy
  node: *node
  timeline:
    - path: {at: switches, lanes: 8, gigatransfers: 16}
    - path: {at: storage0, lanes: 4}
    - path: {at: gpu3, gigatransfers: 2.5}
    - wait: 1h
    - expect: healthy

- name: With too few siblings, a narrow link is only watched
  node: {gpus: 3, data_path: true}
  timeline:
    - path: {at: rail1, lanes: 8}
    - read: 2
    - expect: {verdict: watch, findings: {pcie_path_narrow: node}, reason: mlx5_1}

- name: A narrow link that the GPU reports itself is one finding
  node: *node
  timeline:
    - path: {at: gpu3, lanes: 8}
    - set: {gpu: 3, pcie_width_lanes: 8}
    - read: 3
    - expect: {verdict: drain, findings: {pcie_narrow: 3}}

- name: A rail's link that is slower than its siblings' is watched
  node: *node
  timeline:
    - path: {at: rail1, gigatransfers: 16}
    - read: 2
    - expect: {verdict: watch, findings: {pcie_path_slow: node}, reason: "mlx5_1 (0000:21:00.0) runs at 16 GT/s, while others run at 32"}
    - path: {at: rail1, gigatransfers: 32}
    - read: 2
    - expect: healthy
