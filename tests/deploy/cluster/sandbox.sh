#!/bin/bash
# PID 1 of the sandbox. It covers what a kubelet would change on the machine, says "ready", and then
# lives until its standard input closes. Everything in the sandbox ends with it.
set -euo pipefail

if [ $$ != 1 ] || [ "$(readlink /proc/self/ns/mnt)" = "$1" ]; then
  echo "Only sandbox.py may start this script, in namespaces of its own." >&2
  exit 1
fi

# HostToContainer mounts need shared mounts. unshare has already cut every tie to the machine's.
mount --make-rshared /
hostname node1
ip link set lo up

for folder in /run /var/lib /var/log; do
  mount -t tmpfs -o mode=755 tmpfs "$folder"
done
mount -t tmpfs tmpfs /dev/shm

# Mounted anew, these show our network namespace, and our cgroups as the roots.
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  case $controllers in
    "") name=unified options=(-t cgroup2) ;;
    name=*) name=${controllers#name=} options=(-t cgroup -o "none,$controllers") ;;
    *) name=$controllers options=(-t cgroup -o "$controllers") ;;
  esac
  mkdir "/sys/fs/cgroup/$name"
  mount "${options[@]}" cgroup "/sys/fs/cgroup/$name"
done </proc/self/cgroup

# No namespace holds these settings, and a kubelet insists on its own values. It finds them in
# private files, and can't write to the real ones.
for folder in fs kernel vm; do
  mount --bind -o ro "/proc/sys/$folder" "/proc/sys/$folder"
done
mkdir /run/sysctl
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  path=${setting%=*}
  echo "${setting#*=}" >"/run/sysctl/${path##*/}"
  mount --bind "/run/sysctl/${path##*/}" "/proc/sys/$path"
done

echo ready
exec catatonit -- cat
