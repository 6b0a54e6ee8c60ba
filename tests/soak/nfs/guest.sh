#!/usr/bin/env bash
# guest.sh TOOLS PYTHON PYTEST_ARGUMENT...: the first process of the guest that __main__.py starts.
# It exports a tmpfs, and mounts that from two clients, as /mnt/a and /mnt/b. Each has a network
# and a host name of its own, so the server sees two hosts, which share no cache and no lock.
set -eu
tools=$1 python=$2
shift 2
trap 'echo "The guest'\''s tests exited with $?"; echo o >/proc/sysrq-trigger; sleep 60' EXIT

export PATH=$tools/usr/sbin:$tools/bin:/usr/sbin:/usr/bin:/sbin:/bin
export LD_LIBRARY_PATH=$(echo "$tools"/{usr/,}lib/*-linux-gnu | tr ' ' :)
export PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$PWD HOME=/run TMPDIR=/run OMP_NUM_THREADS=1

mount -t proc proc /proc
mount -t sysfs sysfs /sys
for folder in /run /mnt /var/lib; do mount -t tmpfs tmpfs $folder; done
mkdir -p /mnt/{export,a,b} /var/lib/nfs/v4recovery
touch /var/lib/nfs/{etab,rmtab}
ip link set lo up
ln -s "$tools/bin/kmod" /run/insmod
for module in veth oid_registry sunrpc auth_rpcgss grace lockd nfs_acl netfs fscache \
    dns_resolver nfs nfsv4 nfsd; do
    find "$tools/usr/lib/uml/modules" -name $module.ko -exec /run/insmod {} \;
done

mount -t tmpfs -o size=100m tmpfs /mnt/export
mount -t nfsd nfsd /proc/fs/nfsd
exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check,insecure 10.0.0.0/16:/mnt/export
rpc.mountd --no-nfs-version 2 --no-nfs-version 3 --foreground &
echo 10 >/proc/fs/nfsd/nfsv4gracetime
rpc.nfsd --no-nfs-version 3 4
sleep 1
echo Y >/proc/fs/nfsd/v4_end_grace

number=0
for host in a b; do
    net=10.0.$((++number))
    ip netns add $host
    ip link add to-$host type veth peer name eth0 netns $host
    ip address add $net.1/24 dev to-$host
    ip link set to-$host up
    ip -n $host address add $net.2/24 dev eth0
    ip -n $host link set eth0 up
    options=vers=4.2,addr=$net.1,clientaddr=$net.2,lookupcache=positive
    nsenter --net=/run/netns/$host unshare --uts sh -c \
        "echo $host >/proc/sys/kernel/hostname && mount -i -t nfs4 -o $options $net.1:/ /mnt/$host"
done

"$python" -m pytest -p no:cacheprovider --color=no --basetemp=/mnt/a/tests "$@"
