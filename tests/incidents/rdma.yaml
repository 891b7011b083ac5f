- name: A rail that is down drains after a minute, and returns a minute after it is up
  node: &node {gpus: 8, data_path: true}
  timeline:
    - wait: 5m
    - expect: healthy
    - path: {at: rail3, up: false}
    - read: 4
    - expect: {verdict: unknown, drained: false}
    - read
    - expect: &down {verdict: drain, findings: {rdma_port_down: node}, reason: mlx5_3}
    - path: {at: rail3, up: true}
    - read: 4
    - expect: *down
    - read
    - expect: {verdict: healthy, drained: false, ended: {rdma_port_down: cleared}}
    - path: {at: rail3, up: false}
    - read: 5
    - expect: *down
    - path: {at: rail3, up: true}
    - read: 5
    - expect: healthy

- name: No restart, reset, silence or reboot cures a rail that is down
  node: *node
  timeline:
    - path: {at: rail3, up: false}
    - wait: 2m
    - restart
    - pause: 10m
    - reset: all
    - resume
    - path: {at: rail3, readable: false}
    - wait: 1h
    - expect: *down
    - path: {at: all, readable: false}
    - wait: 1h
    - expect: *down
    - path: {at: all, readable: true}
    - path: {at: rail3, has_rdma_device: false}
    - reboot
    - wait: 1h
    - expect: *down
    - stop
    - lose_state
    - path: {at: rail3, readable: true, has_rdma_device: true}
    - reboot
    - start
    - wait: 5m
    - expect: {verdict: drain, findings: {rdma_port_down: node}, reason: mlx5_3, drained: true}

- name: A rail that cannot be read makes the verdict unknown, drains nothing, and holds no other port's finding open
  node: *node
  config: {health: {expected_rdma_ports: 8}}
  timeline:
    - path: {at: rail0, readable: false}
    - wait: 1h
    - expect: &unread {verdict: unknown, reason: "RDMA port mlx5_0 (0000:11:00.0) cannot be read: timeout"}
    - expect: {drained: false}
    - path: {at: rail3, up: false}
    - wait: 2m
    - expect: *down
    - path: {at: rail3, up: true}
    - wait: 2m
    - expect: *unread
    - stop
    - lose_state
    - start
    - wait: 5m
    - expect: *unread
    - path: {at: rail0, readable: true}
    - read
    - expect: healthy

- name: The verdict needs the PCI bus, and does not need a storage port
  node: *node
  timeline:
    - path: {at: storage0, readable: false}
    - wait: 5m
    - expect: healthy
    - path: {at: all, readable: false}
    - read
    - expect: {verdict: unknown, reason: the PCI bus cannot be listed, drained: false}

- name: Ports that have never answered may be rails
  node: {data_path: true, running: false}
  timeline:
    - path: {at: [rails, storage0, storage1], readable: false}
    - start
    - wait: 5m
    - expect: {verdict: unknown, reason: cannot be read, drained: false}

- name: A rail that was up in the last boot is down from the start of this one
  node: *node
  timeline:
    - stop
    - path: {at: rail3, up: false}
    - reboot
    - start
    - expect: unknown
    - wait: 1m
    - expect: *down
    - forget: rail3
    - reboot
    - wait: 2m
    - expect: {verdict: healthy, drained: false}

- name: Rails that take half a minute to come up after a boot are healthy
  node: *node
  timeline:
    - stop
    - path: {at: rails, up: false}
    - reboot
    - start
    - read: 2
    - path: {at: rails, up: true}
    - read
    - expect: {verdict: healthy, drained: false}

- name: A switch that fails, and bounces, is one finding that ends by itself
  node: *node
  timeline:
    - path: {at: rails, up: false}
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node}, reason: the switch or the subnet manager}
    - path: {at: rails, errors.link_downed: 4, up: true}
    - path: {at: rail5, errors.link_downed: 6}
    - wait: 2m
    - expect: {verdict: healthy, drained: false}
    - wait: 1h
    - expect: healthy

- name: A rail's card leaves the bus
  node: *node
  timeline:
    - path: {at: rail3, on_bus: false}
    - read: 2
    - expect: &missing {verdict: reboot, findings: {rdma_card_missing: node}, reason: mlx5_3}
    - reboot
    - wait: 1h
    - expect: *missing
    - path: {at: rail3, on_bus: true}
    - reboot
    - read: 2
    - expect: {verdict: healthy, drained: false}
    - path: {at: rail3, on_bus: false}
    - wait: 1h
    - forget: rail3
    - wait: 11m
    - expect: {verdict: healthy, drained: false}

- name: A card that has another address after a boot is not missing
  node: *node
  timeline:
    - path: {at: rail3, address: "0000:f1:00.0"}
    - path: {at: nvswitch1, address: "0000:f2:00.0"}
    - reboot
    - wait: 5m
    - expect: healthy

- name: A rail that goes into a pod or a guest is healthy, and one with no driver is down
  node: *node
  config: {health: {expected_rdma_ports: 8}}
  timeline:
    - path: {at: rail1, has_rdma_device: false}
    - path: {at: rail2, driver: vfio-pci}
    - wait: 1h
    - expect: healthy
    - stop
    - lose_state
    - start
    - wait: 5m
    - expect: healthy
    - path: {at: rail3, driver: ""}
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node}, reason: has no driver}

- name: A storage port is only watched
  node: *node
  timeline:
    - path: {at: storage0, up: false}
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}, reason: mlx5_8}
    - path: {at: storage0, on_bus: false}
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}, reason: no longer on the PCI bus}
    - forget: storage0
    - wait: 2m
    - expect: healthy

- name: A lone Ethernet card is no rail, unless a count is expected
  node: &new {gpus: 8, data_path: true, running: false}
  timeline:
    - path: {at: rails, on_bus: false}
    - start
    - path: {at: storage0, up: false}
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}}
    - config: {health: {expected_rdma_ports: 1}}
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node}}

- name: With no fabric, Ethernet cards away from the GPUs are rails only once they have carried RDMA
  node: *new
  timeline:
    - path: {at: [rail2, rail3, rail4, rail5, rail6, rail7], on_bus: false}
    - path: {at: [rail0, rail1], link_layer: ethernet, model: "15b3:101b", gigabits: 100, beside_gpu: false}
    - start
    - path: {at: rail1, up: false}
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}, drained: false}
    - path: {at: [rail0, rail1], up: true, received_bytes: 4096}
    - wait: 2m
    - expect: healthy
    - stop
    - path: {at: rail1, up: false}
    - reboot
    - start
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node}, reason: mlx5_1}

- name: RoCE cards beside the GPUs are rails before any traffic, and a storage card that carries RDMA is not
  node: *new
  timeline:
    - path: {at: rails, link_layer: ethernet}
    - path: {at: storage0, received_bytes: 4096, beside_gpu: true}
    - start
    - path: {at: storage0, up: false}
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}}
    - path: {at: storage0, up: true}
    - path: {at: rail3, up: false}
    - wait: 2m
    - expect: *down

- name: An expected count is met by RoCE cards that are away from the GPUs and have carried nothing yet
  node: *new
  config: {health: {expected_rdma_ports: 8}}
  timeline:
    - path: {at: rails, link_layer: ethernet, beside_gpu: false}
    - path: {at: rail0, has_rdma_device: false}
    - start
    - wait: 5m
    - expect: healthy
    - path: {at: rail3, up: false}
    - wait: 2m
    - expect: *down

- name: Seven of eight like cards are up, and the eighth never has been
  node: *new
  timeline:
    - path: {at: rail3, up: false}
    - start
    - wait: 2m
    - expect: *down
    - path: {at: rail3, up: true}
    - wait: 2m
    - expect: {verdict: healthy, drained: false}

- name: The eighth card was left uncabled on purpose
  node: *new
  timeline:
    - path: {at: rail3, up: false}
    - start
    - wait: 2m
    - forget: rail3
    - reboot
    - wait: 5m
    - expect: {verdict: healthy, drained: false}

- name: With four of eight cards cabled the rest are watched, and drain if they are expected
  node: *new
  timeline:
    - path: {at: [rail1, rail3, rail5, rail7], up: false}
    - start
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}, reason: mlx5_3}
    - config: {health: {expected_rdma_ports: 8}}
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node, rdma_other_port_down: node}, reason: "4 of 8 RDMA rails have ever been up (never up: mlx5_1"}
    - path: {at: rails, up: true}
    - wait: 2m
    - expect: healthy

- name: A rail falls to half speed, and it is no cure that the others follow
  node: *node
  timeline:
    - path: {at: rail3, gigabits: 200}
    - read
    - expect: healthy
    - read
    - expect: &slow {verdict: drain, findings: {rdma_port_slow: node}, reason: "mlx5_3 (0000:41:00.0) runs at 200 Gb/s instead of 400"}
    - path: {at: rails, gigabits: 200}
    - reboot
    - wait: 1h
    - expect: *slow
    - path: {at: rails, gigabits: 400}
    - read: 4
    - expect: *slow
    - read
    - expect: healthy

- name: Rails that all slow alike are watched, until the speed is acknowledged
  node: *node
  timeline:
    - path: {at: rails, gigabits: 200}
    - read: 2
    - expect: {verdict: watch, findings: {rdma_port_slow: node}}
    - ack
    - reboot
    - wait: 5m
    - expect: healthy

- name: With no history, a slow rail drains if each GPU has one
  node: *new
  timeline:
    - path: {at: rail3, gigabits: 200}
    - start
    - read
    - expect: *slow
    - path: {at: rails, gigabits: 200}
    - wait: 5m
    - expect: *slow

- name: With no history, a further card of the rails' model is for storage
  node: *new
  timeline:
    - path: {at: storage0, model: "15b3:1021", link_layer: infiniband, gigabits: 200}
    - start
    - read
    - expect: healthy

- name: A rail that drops three times drains until it is quiet
  node: *node
  timeline:
    - path: {at: rail3, errors.link_downed: 2}
    - read: 3
    - expect: healthy
    - path: {at: rail3, errors.link_downed: 3}
    - read: 2
    - expect: &flapping {verdict: drain, findings: {rdma_port_flapping: node}, reason: mlx5_3}
    - pause: 10m
    - reset: all
    - resume
    - wait: 5h
    - expect: *flapping
    - wait: 2h
    - expect: {verdict: healthy, ended: {rdma_port_flapping: quiet time}}

- name: A rail that drops every 20 minutes drains at the fifth drop, across a restart, a reboot and a clock step
  node: *node
  timeline:
    - path: {at: rail3, errors.link_downed: 1}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 2}
    - wait: 20m
    - kill
    - start
    - clock_step: +48h
    - path: {at: rail3, errors.link_downed: 3}
    - wait: 20m
    - reboot
    - path: {at: rail3, errors.link_downed: 1}
    - wait: 20m
    - expect: healthy
    - path: {at: rail3, errors.link_downed: 2}
    - wait: 20m
    - expect: &five {verdict: drain, findings: {rdma_port_flapping: node}, reason: "mlx5_3 (0000:41:00.0) dropped 5 times in a day"}
    - ack: {finding: rdma_port_flapping}
    - path: {at: rail3, errors.link_downed: 3}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 4}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 5}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 6}
    - wait: 20m
    - expect: {verdict: healthy, drained: false}
    - path: {at: rail3, errors.link_downed: 7}
    - wait: 20m
    - expect: *five

- name: A reboot ends the finding, and the next drop of that day opens it again
  node: *node
  timeline:
    - path: {at: rail3, errors.link_downed: 2}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 4}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 5}
    - wait: 20m
    - expect: *five
    - reboot
    - wait: 20m
    - expect: {verdict: healthy, ended: {rdma_port_flapping: reboot}}
    - path: {at: rail3, errors.link_downed: 1}
    - wait: 20m
    - expect: {verdict: drain, findings: {rdma_port_flapping: node}, reason: 6 times}

- name: Drops that are over a day old, or that another rail shared, do not add up to five
  node: *node
  timeline:
    - path: {at: rail3, errors.link_downed: 2}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 4}
    - wait: 25h
    - path: {at: rail3, errors.link_downed: 6}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 8}
    - wait: 20m
    - path: {at: rail3, errors.link_downed: 9}
    - read
    - path: {at: rail5, errors.link_downed: 1}
    - wait: 20m
    - expect: {verdict: healthy, drained: false}

- name: A drop that both the state and the counter show is one drop, and one odd count is none
  node: *node
  timeline:
    - path: {at: rail3, errors.link_downed: 200}
    - read
    - path: {at: rail3, errors.link_downed: 0}
    - read: 3
    - path: {at: rail3, up: false}
    - read
    - path: {at: rail3, up: true}
    - read: 3
    - path: {at: rail3, up: false}
    - read: 3
    - path: {at: rail3, up: true}
    - read: 3
    - expect: healthy

- name: Drops are seen in a port's state when its counter has saturated
  node: *new
  timeline:
    - path: {at: rail3, errors.link_downed: 255}
    - start
    - path: {at: rail3, up: false}
    - read
    - path: {at: rail3, up: true}
    - read
    - path: {at: rail3, up: false}
    - read
    - path: {at: rail3, up: true}
    - read
    - expect: healthy
    - path: {at: rail3, up: false}
    - read
    - path: {at: rail3, up: true}
    - read
    - expect: *flapping
    - ack
    - read: 3
    - expect: {verdict: healthy, drained: false}

- name: Symbol errors that rise are watched, even as the counter saturates
  node: *new
  timeline:
    - path: {at: rail3, errors.symbol: 60000}
    - start
    - wait: 20m
    - expect: healthy
    - path: {at: rail3, errors.symbol: 70000}
    - read: 2
    - expect: {verdict: watch, findings: {rdma_errors_rising: node}, reason: 5535 errors on RDMA port mlx5_3}
    - wait: 7h
    - expect: healthy

- name: Firmware that has stopped calls for a reboot on a rail, and not on another card
  node: *node
  timeline:
    - kernel: "mlx5_core 0000:41:00.2: poll_health:825:(pid 0): device's health compromised - reached miss count"
    - read
    - expect: healthy
    - kernel: "mlx5_core <storage0>: poll_health:825:(pid 0): device's health compromised - reached miss count"
    - read
    - expect: {verdict: watch, findings: {rdma_firmware_stopped: node}}
    - kernel: "mlx5_core <rail3>: poll_health:825:(pid 0): device's health compromised - reached miss count"
    - restart
    - wait: 2d
    - expect: {verdict: reboot, findings: {rdma_firmware_stopped: node}, reason: mlx5_3}
    - reboot
    - expect: healthy

- name: An ack of one rail does not hide the next, and the whole part can be switched off
  node: *node
  timeline:
    - path: {at: rail0, up: false}
    - wait: 2m
    - ack
    - expect: healthy
    - path: {at: rail0, up: true}
    - path: {at: rail3, up: false}
    - wait: 2m
    - expect: *down
    - config: {data_path: {rdma: false}}
    - read
    - expect: {verdict: healthy, ended: {rdma_port_down: config}}

- name: A card that the driver has given up on keeps its driver, and loses only its RDMA device
  node: *node
  timeline:
    - kernel: "mlx5_core <rail3>: poll_health:803:(pid 0): Fatal error 1 detected"
    - read
    - expect: healthy
    - kernel: "mlx5_core <rail3>: mlx5_health_try_recover:343:(pid 9): health recovery flow aborted, PCI reads still not working"
    - path: {at: rail3, has_rdma_device: false}
    - wait: 1d
    - expect: {verdict: reboot, findings: {rdma_firmware_stopped: node}}

- name: A RoCE rail that pods give back with its interface off is only watched, unless it is expected
  node: *new
  timeline:
    - path: {at: rails, link_layer: ethernet, state: switched off}
    - start
    - path: {at: rail3, up: false}
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}, reason: switched off}
    - path: {at: rail3, up: true, errors.link_downed: 4}
    - wait: 2m
    - expect: healthy
    - config: {health: {expected_rdma_ports: 8}}
    - path: {at: rail3, up: false}
    - wait: 2m
    - expect: *down

- name: A new kernel that lacks the RDMA module is no pod
  node: *node
  config: {health: {expected_rdma_ports: 8}}
  timeline:
    - path: {at: rails, has_rdma_device: false, missing_module: mlx5_ib}
    - reboot
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node}, reason: mlx5_ib is not loaded}
    - stop
    - lose_state
    - start
    - wait: 2m
    - expect: {verdict: drain, findings: {rdma_port_down: node}, reason: only 0 of 8}

- name: On a new node, ports that wait for a subnet manager are watched
  node: *new
  timeline:
    - path: {at: rails, up: false, state: init}
    - start
    - wait: 2m
    - expect: {verdict: watch, findings: {rdma_other_port_down: node}, reason: "is down: init"}

- name: With no history, half of the rails are slow
  node: *new
  timeline:
    - path: {at: [rail0, rail1, rail2, rail3], gigabits: 100}
    - start
    - read
    - expect: {verdict: watch, findings: {rdma_port_slow: node}}

- name: Drops that every rail shares are no flapping, though some rails are in a pod or cannot be read
  node: {data_path: true}
  timeline:
    - path: {at: rail0, has_rdma_device: false}
    - path: {at: rail2, readable: false}
    - path: {at: [rail0, rail1, rail2, rail3], errors.link_downed: 2}
    - read: 2
    - path: {at: [rail0, rail1, rail2, rail3], errors.link_downed: 4}
    - read: 3
    - expect: {drained: false}
    - path: {at: rail1, errors.link_downed: 8}
    - read: 3
    - expect: {verdict: drain, findings: {rdma_port_flapping: node}, reason: mlx5_1}

- name: Nor are they once a pod has taken the other rails
  node: {data_path: true}
  timeline:
    - path: {at: rails, errors.link_downed: 4}
    - read: 4
    - path: {at: [rail0, rail1, rail2], has_rdma_device: false}
    - read: 3
    - expect: {drained: false}

- name: Nor once a pod gives back the rails that it had during the drops
  node: {data_path: true}
  timeline:
    - path: {at: [rail0, rail1], has_rdma_device: false}
    - read: 2
    - path: {at: rails, errors.link_downed: 4}
    - read: 4
    - path: {at: [rail0, rail1], has_rdma_device: true}
    - read: 4
    - expect: {drained: false}

- name: A rail whose counter has stopped does not show that the others' drops were their own
  node: {data_path: true, running: false}
  timeline:
    - path: {at: rail3, errors.link_downed: 255}
    - start
    - path: {at: rail2, driver: vfio-pci}
    - wait: 11m
    - path: {at: [rail0, rail1], errors.link_downed: 4}
    - read: 3
    - expect: healthy

- name: A cable that is reseated during a pause is not flapping
  node: {data_path: true}
  timeline:
    - pause: 10m
    - path: {at: rail3, errors.link_downed: 3}
    - resume
    - read: 3
    - expect: healthy
