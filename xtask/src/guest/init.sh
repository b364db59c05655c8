#!/bin/sh
# The first process of a guest that knows no address: IPv4 comes by DHCP, and IPv6 is left to the kernel's defaults.
set -eu
export PATH=/sbin:/opt/busybox
mkdir -p /dev /proc
mount -t devtmpfs none /dev
mount -t proc none /proc
/sbin/modprobe -a virtio_pci virtio_net
ip link set eth0 up
udhcpc -f -q -i eth0 -O mtu -s /lease
exec /server "${NAME:?}"
