#!/bin/sh
# Runs the FRR that is unpacked under $1, with the BGP configuration $2, in a mount namespace of its own.
set -eu
root=$1
libraries=$root/usr/lib/x86_64-linux-gnu

# FRR wants a group, and folders, that only it gets to see.
printf 'root:x:0:\nfrrvty:x:0:root\n' >/run/group
mount --bind /run/group /etc/group
mount -t tmpfs none /var/lib
mount -t tmpfs none /var/tmp

start() {
    daemon=$root/usr/lib/frr/$1
    shift
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries:$libraries/frr" "$daemon" \
        --user root --group root --vty_port 0 --log stdout "$@" &
}
await() {
    until [ -S "/run/frr/$1" ]; do
        kill -0 $!
        sleep 0.1
    done
}
start mgmtd
await mgmtd_be.sock
start zebra
await zserv.api
start bgpd --config_file "$2"
wait
