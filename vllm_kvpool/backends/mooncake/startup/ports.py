"""Moves Mooncake's listeners from every address of the host to the advertised one.

No setting of Mooncake binds them, and a socket filter takes CAP_NET_ADMIN on newer kernels. So each
listener is replaced, under its descriptor, by one that has the same port on that address alone.
A transfer engine that another connector started first, and the ports that the Ascend transport
binds itself, stay as they are.
"""

import logging
import os
import re
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from vllm_kvpool.backends.mooncake.lender import libc

logger = logging.getLogger("vllm.kvpool")

Address = IPv4Address | IPv6Address

MAX_ENGINE_PORTS = 2  # a transfer engine has one for handshakes, and one for data over TCP
_DEFAULT_PORTS = {"MIN": 15000, "MAX": 17000}
_EPOLL_CTL_ADD, _EPOLL_CTL_DEL = 1, 2
_EPOLL_EVENT = struct.Struct("=IQ" if os.uname().machine == "x86_64" else "IQ")
_TIMEVAL = struct.Struct("ll")
_ONE_AT_A_TIME = threading.Lock()


class _Listener(NamedTuple):
    descriptor: int
    port: int


class _Watch(NamedTuple):
    """A descriptor's entry in an epoll set."""

    epoll: int
    event: bytes


@contextmanager
def bound_to(hosts: set[str], *, offloads: bool) -> Iterator[None]:
    """Bind the ports that Mooncake opens in this block. Warns of each that stays as it is."""
    with _ONE_AT_A_TIME:
        before = _open_listeners()
        yield
        opened = _open_listeners() - before
        own = _mooncakes(opened, offloads)
        causes = dict.fromkeys(opened - own, "it may not be Mooncake's")
        for listener in own:
            try:
                _rebind(listener, _local_address(hosts))
            except (OSError, ValueError) as error:
                causes[listener] = str(error)
    for listener, cause in causes.items():
        logger.warning(
            "kvpool leaves port %d open on every address of this host, and not only on %s: %s. "
            "Whoever reaches Mooncake's ports can read and change KV, so put them behind a "
            "firewall, or set VLLM_HOST_IP to an address of this host",
            listener.port,
            " and ".join(sorted(hosts)),
            cause,
        )


def _mooncakes(opened: set[_Listener], offloads: bool) -> set[_Listener]:
    """Another thread may have opened a port meanwhile, so none is taken where there are more."""
    low, high = map(_port_limit, _DEFAULT_PORTS)
    engines = {listener for listener in opened if low <= listener.port <= high}
    groups = (engines, MAX_ENGINE_PORTS), (opened - engines, int(offloads))
    return {listener for group, most in groups if len(group) <= most for listener in group}


def _port_limit(end: str) -> int:
    """Mooncake takes both spellings."""
    text = os.environ.get(f"MC_{end}_RPC_PORT") or os.environ.get(f"MC_{end}_PRC_PORT", "")
    return int(text) if text.isdecimal() else _DEFAULT_PORTS[end]


def _local_address(hosts: set[str]) -> Address:
    """The address at which the peers' connections arrive. Raises if that cannot be known."""
    name, *other_names = {host.strip("[]") for host in hosts}
    if other_names:
        raise ValueError("MC_TCP_BIND_ADDRESS and VLLM_HOST_IP differ")
    results = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    found = {ip_address(result[4][0]) for result in results}
    version = 6 if "MC_USE_IPV6" in os.environ else 4  # of the addresses that peers try
    address, *others = [each for each in found if each.version == version] or found
    is_literal = ":" in name or name == str(address)
    # A host often knows its own name as loopback, while its peers do not.
    if others or (address.is_loopback and not is_literal and name != "localhost"):
        raise ValueError("other hosts may know that name by another address")
    if address.is_unspecified:
        raise ValueError("that is no single address")
    with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as trial:
        try:
            trial.bind((str(address), 0))
        except OSError:
            raise ValueError("this host lacks that address, as it does behind NAT") from None
    return address


def _rebind(listener: _Listener, address: Address) -> None:
    descriptor, port = listener
    with ExitStack() as stack:
        old = stack.enter_context(_socket_of(os.dup(descriptor)))
        new = stack.enter_context(_listen_beside(old, address, port))
        watches = _watches(descriptor)
        # An event loop may not yet have made its listener non-blocking.
        os.set_blocking(new.fileno(), os.get_blocking(descriptor) and not watches)
        try:
            _replace(descriptor, new, watches)
        except OSError:
            _replace(descriptor, old, watches)
            raise
        # A thread that waits on the old one turns to the new one when its wait ends. To cut that
        # short makes Mooncake log an error, so a wait with a timeout, of 1 s, is left to run out.
        if not any(_receive_timeout(old)):
            with suppress(OSError):
                old.shutdown(socket.SHUT_RDWR)
    _hang_up_on_others(port, address)


def _listen_beside(old: socket.socket, address: Address, port: int) -> socket.socket:
    with ExitStack() as on_failure:
        new = on_failure.enter_context(socket.socket(old.family))
        name = str(address)
        if old.family == socket.AF_INET6 and address.version == 4:
            new.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            name = f"::ffff:{address}"
        new.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _receive_timeout(old))
        new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _sharing_its_port(old), _sharing_its_port(new):
            new.bind((name, port))
            new.listen(socket.SOMAXCONN)
        on_failure.pop_all()
    return new


@contextmanager
def _sharing_its_port(listener: socket.socket) -> Iterator[None]:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        yield
    finally:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)


def _receive_timeout(listener: socket.socket) -> bytes:
    return listener.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL.size)


def _replace(descriptor: int, by: socket.socket, watches: list[_Watch]) -> None:
    """An epoll set watches a socket and not its descriptor, so each must learn of the change."""
    for watch in watches:
        libc.epoll_ctl(watch.epoll, _EPOLL_CTL_DEL, descriptor, None)
    os.dup2(by.fileno(), descriptor)
    for watch in watches:
        if libc.epoll_ctl(watch.epoll, _EPOLL_CTL_ADD, descriptor, watch.event):
            raise OSError("Mooncake's event loop does not take another socket")


def _watches(descriptor: int) -> list[_Watch]:
    entry = re.compile(rf"^tfd: +{descriptor} +events: +(\w+) +data: +(\w+)", re.MULTILINE)
    watches = []
    for epoll in _descriptors("anon_inode:[eventpoll]"):
        with suppress(FileNotFoundError):  # its thread has closed it
            for events, data in entry.findall(Path(f"/proc/self/fdinfo/{epoll}").read_text()):
                watches.append(_Watch(epoll, _EPOLL_EVENT.pack(int(events, 16), int(data, 16))))
    if not (watches or os.get_blocking(descriptor)):
        raise OSError("the kernel does not say which event loop waits on it")
    return watches


def _hang_up_on_others(port: int, address: Address) -> None:
    """End the connections that were accepted on another address during the set-up."""
    for _, each, local, local_port in _tcp_sockets():
        if local_port == port and local != address and not local.is_unspecified:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def _open_listeners() -> set[_Listener]:
    """Those on every address. Unlike Python's and most libraries', Mooncake's survive an exec."""
    found = set()
    for descriptor, each, address, port in _tcp_sockets():
        with suppress(OSError):
            listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and address.is_unspecified and os.get_inheritable(descriptor):
                found.add(_Listener(descriptor, port))
    return found


def _tcp_sockets() -> Iterator[tuple[int, socket.socket, Address, int]]:
    """Each descriptor, its socket, and the address and port of its own end."""
    for descriptor in _descriptors("socket:"):
        with suppress(OSError):
            each = _socket_of(descriptor)
            try:
                kind = each.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
                if each.family in (socket.AF_INET, socket.AF_INET6) and kind == socket.SOCK_STREAM:
                    name, port = each.getsockname()[:2]
                    address = ip_address(name)
                    yield descriptor, each, getattr(address, "ipv4_mapped", None) or address, port
            finally:
                each.detach()


def _socket_of(descriptor: int) -> socket.socket:
    """Told that it does not block, Python leaves its mode alone, whatever the default timeout."""
    return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)


def _descriptors(kind: str) -> Iterator[int]:
    with suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):  # it has been closed
                if os.readlink(f"/proc/self/fd/{name}").startswith(kind):
                    yield int(name)
