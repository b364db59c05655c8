#!/bin/sh
# The first process of a QEMU guest that runs the packet tests. The guest ends with it.
set -eu
export PATH=/usr/sbin:/sbin:/opt/busybox
mkdir -p /proc /sys /tmp /run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t bpf bpf /sys/fs/bpf
echo "Kernel $(uname -r)"

for harden in 0 2; do
    echo "$harden" > /proc/sys/net/core/bpf_jit_harden
    echo "Packet tests with bpf_jit_harden=$harden"
    /opt/mooring/packets --quiet
    /opt/mooring/packets --quiet --ignored --nocapture
done
echo "Both runs passed"
poweroff -f
