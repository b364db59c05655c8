#!/bin/sh
# Applies what udhcpc was offered.
set -eu
export PATH=/opt/busybox
[ "$1" = bound ] || exit 0
ip link set "${interface:?}" mtu "${mtu:?}"
ip addr add "${ip:?}/${mask:?}" dev "$interface"
ip route add default via "${router:?}"
