# Shared by the scripts that run inside a booted Debian, with the packages and the NVIDIA rig under /test.
exec >/out/log 2>&1
trap 'journalctl -u "gpunode*" --no-pager | tail -8 | cut -c-250; systemctl poweroff --force' EXIT
set -eux
unit=gpunode-exporter
config=/etc/$unit/config.yaml
python=/opt/$unit/python/bin/python3.12

if [ -e /test/new.deb ]; then
    format=deb
    install_package() { dpkg --install "/test/$1.deb" </dev/null; }
    remove_package() { dpkg --remove $unit; }
    changed_files() { dpkg --verify $unit; }
else
    format=rpm
    install_package() { rpm --upgrade --replacepkgs --nodeps "/test/$1.rpm"; }
    remove_package() { rpm --erase $unit; }
    changed_files() { rpm --verify --nodeps $unit; }
fi

until_true() {
    { set +x; } 2>/dev/null
    for _ in $(seq 200); do "$@" && { set -x; return; }; sleep 0.2; done
    false
}
fails() { if "$@"; then false; fi; }
page() { curl -s 127.0.0.1:19835/metrics; }
page_has() { page | grep -qE "$1"; }
main_pid() { systemctl show -p MainPID --value "${1:-$unit}"; }
runs_bundled_python() { [ "$(readlink "/proc/$(main_pid "$1")/exe")" = $python ]; }
leftovers() { find /etc /opt /usr /lib /var -name '*gpunode*' -prune -print | sort; }

use_the_rig() {
    cp -r /test/node /srv/node
    chmod -R a+rX /srv/node
    mkdir -p /etc/systemd/system/$unit.service.d
    printf '%s\n' '[Service]' 'Environment=LD_LIBRARY_PATH=/srv/node/lib STAND_IN_SCENARIO=/srv/node/nvml.scenario' \
        >/etc/systemd/system/$unit.service.d/rig.conf
    echo 'ARGS=--path.sysfs=/srv/node/sys' >/etc/default/$unit
}
drop_the_rig() { rm -r /etc/systemd/system/$unit.service.d /etc/default/$unit; }

# Releases spell the same number differently, so it is printed in one way. This fails if the finding is not open.
finding() {
    page | awk '/^gpunode_finding_start_timestamp_seconds.*xid_serious/ { printf "%s %.3f\n", $1, $2; found = 1 } END { exit !found }'
}

# Edits the config, and opens a finding whose only sign is then wiped, so that only the state file can bring it back.
edit_the_config_and_open_a_finding() {
    echo 'health: {kernel_log: /srv/node/kmsg}' >>$config
    cp $config /run/edited.yaml
    systemctl restart $unit
    until_true page_has '^gpunode_gpus_usable 2'
    echo "3,1,$(awk '{ printf "%.0f", $1 * 1e6 }' /proc/uptime),-;NVRM: Xid (PCI:0000:18:00): 119, Timeout" >>/srv/node/kmsg
    until_true finding
    opened=$(finding)
    : >/srv/node/kmsg
}
the_config_and_the_finding_are_kept() {
    cmp $config /run/edited.yaml
    until_true page_has '^gpunode_gpu_up.*0000:2a:00.0.* 1'
    [ "$(finding)" = "$opened" ]
}
