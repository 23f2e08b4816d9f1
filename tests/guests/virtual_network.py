"""Bridges, routes and netfilter among network namespaces. It runs on Linux too, as root of a new network namespace."""
import contextlib
import ctypes
import errno
import json
import os
import re
import select
import socket
import struct
import subprocess
import time

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None)
os.environ["PATH"] += ":/usr/sbin:/sbin"


def current():
    return os.open("/proc/self/ns/net", os.O_RDONLY)


router = current()


@contextlib.contextmanager
def inside(namespace):
    assert libc.setns(namespace, CLONE_NEWNET) == 0
    yield
    assert libc.setns(router, CLONE_NEWNET) == 0


def new_namespace():
    with inside(router):
        assert libc.unshare(CLONE_NEWNET) == 0
        return current()


def run(command, text=None, namespace=router):
    with inside(namespace):
        return subprocess.run(command.split(), input=text, text=True, capture_output=True, close_fds=False)


def succeed(command, text=None, namespace=router):
    result = run(command, text, namespace)
    assert result.returncode == 0, (command, result.stderr)
    return result.stdout


def ip(lines, namespace=router):
    succeed("ip -batch -", lines.replace("; ", "\n") + "\n", namespace)


def refuses(command, cause):
    result = run(command)
    assert result.returncode != 0 and cause in result.stderr, (command, result.stderr)


def rules(table, lines, namespace=router):
    succeed("iptables-nft-restore", f"*{table}\n" + lines.replace("; ", "\n") + "\nCOMMIT\n", namespace)


def sysctl(name, value, namespace=router):
    with inside(namespace), open(f"/proc/sys/net/{name}", "w") as file:
        file.write(str(value))


def link(name, namespace=router):
    return json.loads(succeed(f"ip -json -statistics link show {name}", None, namespace))[0]


def until(condition):
    while not condition():
        time.sleep(0.02)


def attach(name, address, gateway, bridge=None):
    """A new namespace at the end of a veth."""
    namespace = new_namespace()
    ip(f"link add {name} type veth peer name eth0 netns /proc/{os.getpid()}/fd/{namespace}; link set {name} up")
    ip(f"link set {name} master {bridge}" if bridge else f"address add {gateway}/24 dev {name}")
    ip(f"link set lo up; address add {address}/24 dev eth0; link set eth0 up; route add default via {gateway}", namespace)
    until(lambda: link(name)["operstate"] == link("eth0", namespace)["operstate"] == "UP")
    return namespace


def new_socket(namespace, kind=socket.SOCK_STREAM, port=None, family=socket.AF_INET):
    with inside(namespace):
        made = socket.socket(family, kind)
    if port is not None:
        made.bind(("", port))
        if kind == socket.SOCK_STREAM:
            made.listen()
    return made


def connect(namespace, address, server):
    """The client's address and its own, as the server sees them."""
    with new_socket(namespace, family=server.family) as client:
        client.connect(address)
        accepted, (source, *_) = server.accept()
        client.sendall(b"there")
        accepted.sendall(b"back")
        assert (accepted.recv(9), client.recv(9), client.getpeername()[:2]) == (b"there", b"back", address)
        return source, accepted.getsockname()[0]


def error_of(namespace, address):
    with new_socket(namespace) as client:
        return errno.errorcode[client.connect_ex(address)]


def exchange(client, address, server):
    client.sendto(b"question", address)
    _, source = server.recvfrom(99)
    server.sendto(b"answer", source)
    assert client.recvfrom(99) == (b"answer", address)
    return source


def dropped(chain, namespace=router):
    listing = succeed(f"iptables-nft -nvxL {chain}", None, namespace)
    return sum(int(line.split()[0]) for line in listing.splitlines() if re.search(r"^ +\d+ +\d+ +DROP", line))


def snmp(protocol, name):
    with open("/proc/self/net/snmp") as file:
        names, values = (line.split() for line in file if line.startswith(protocol + ":"))
    return int(values[names.index(name)])


ip("link set lo up; link add br0 type bridge; address add 10.1.0.1/24 dev br0; link set br0 up")
if os.path.exists("/proc/sys/net/bridge"):
    sysctl("bridge/bridge-nf-call-iptables", 0)
a, b = attach("va", "10.1.0.2", "10.1.0.1", "br0"), attach("vb", "10.1.0.3", "10.1.0.1", "br0")
far = attach("far", "10.2.0.2", "10.2.0.1")
until(lambda: link("br0")["operstate"] == "UP")
at_b, at_far, at_router = (new_socket(namespace, port=80) for namespace in (b, far, router))


def links_and_routes_are_listed():
    assert (link("va")["master"], link("va")["link_index"]) == ("br0", link("eth0", a)["ifindex"])
    routes = [line.strip() for line in succeed("ip route", None, a).splitlines()]
    assert routes == ["default via 10.1.0.1 dev eth0", "10.1.0.0/24 dev eth0 proto kernel scope link src 10.1.0.2"], routes
    refuses("ip link add va type veth", "File exists")
    refuses("ip link set br0 master br0", "")
    refuses("ip link delete lo", "not supported")
    refuses("ip route add 10.9.0.0/24 via 10.8.0.1", "")
    refuses("ip route add 10.1.0.0/24 dev far", "File exists")
    refuses("ip route delete 10.9.0.0/24", "No such process")
    ip("route add unreachable 10.9.0.0/24")
    assert error_of(router, ("10.9.0.1", 80)) == "EHOSTUNREACH"


def an_address_keeps_its_prefix_scope_and_label():
    ip("link add d0 up type bridge; address add 10.4.0.1/24 dev d0 scope host label d0:1; address add 10.4.0.1/16 dev d0")
    ip("address delete 10.4.0.1/16 dev d0; route add 10.5.0.0/24 dev far src 10.4.0.1")
    (left,) = json.loads(succeed("ip -4 -json address show d0"))[0]["addr_info"]
    assert (left["prefixlen"], left["scope"], left["label"]) == (24, "host", "d0:1"), left
    ip("link delete d0")
    assert "10.5.0.0" not in succeed("ip route")


def a_write_needs_the_rights_of_the_sockets_opener():
    header, capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    effective, capabilities[0] = capabilities[0], 0
    assert libc.capset(header, capabilities) == 0
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        capabilities[0] = effective
        assert libc.capset(header, capabilities) == 0
        raise_loopback = struct.pack("IHHII4xIII", 32, 19, 5, 0, 0, 1, 1, 1)
        netlink.send(raise_loopback)
        netlink.sendto(raise_loopback, (0, 0))
        assert [struct.unpack_from("i", netlink.recv(999), 16)[0] for _ in range(2)] == [-errno.EPERM, 0]


def a_bridge_joins_its_ports():
    assert connect(a, ("10.1.0.3", 80), at_b) == ("10.1.0.2", "10.1.0.3")
    assert connect(a, ("10.1.0.1", 80), at_router) == ("10.1.0.2", "10.1.0.1")
    assert connect(router, ("10.1.0.3", 80), at_b) == ("10.1.0.1", "10.1.0.3")
    assert error_of(a, ("10.1.0.3", 81)) == error_of(a, ("127.0.0.1", 80)) == "ECONNREFUSED"
    with new_socket(a, socket.SOCK_DGRAM) as sender, new_socket(b, socket.SOCK_DGRAM, 99) as hearer:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.sendto(b"all", ("10.1.0.255", 99))
        group = socket.inet_aton("239.1.2.3")
        hearer.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group + socket.inet_aton("10.1.0.3"))
        assert hearer.recv(9) == b"all"
        sender.sendto(b"some", ("239.1.2.3", 99))
        assert hearer.recv(9) == b"some"


def ipv6_crosses_it_too():
    ip("address add fd00::2/64 dev eth0 nodad", a)
    ip("address add fd00::3/64 dev eth0 nodad", b)
    with new_socket(b, port=86, family=socket.AF_INET6) as server:
        assert connect(a, ("fd00::3", 86), server) == ("fd00::2", "fd00::3")
    sysctl("ipv6/conf/all/disable_ipv6", 1, a)
    assert succeed("ip -6 address", None, a) == ""


def links_count_what_they_carry():
    before, opens = link("vb")["stats64"], snmp("Tcp", "ActiveOpens")
    with new_socket(router) as client:
        client.connect(("10.1.0.3", 80))
        with at_b.accept()[0] as accepted:
            client.sendall(bytes(50_000))
            accepted.recv(50_000, socket.MSG_WAITALL)
    after = link("vb")["stats64"]
    assert 50_000 < after["tx"]["bytes"] - before["tx"]["bytes"] < 60_000
    assert 0 < after["rx"]["bytes"] - before["rx"]["bytes"] < 10_000
    assert snmp("Tcp", "ActiveOpens") == opens + 1


def a_router_forwards_only_when_told():
    sysctl("ipv4/ip_forward", 0)
    with new_socket(a, socket.SOCK_DGRAM) as client, new_socket(far, socket.SOCK_DGRAM, 53) as server:
        with new_socket(router, socket.SOCK_DGRAM, 53) as marker:
            client.sendto(b"lost", ("10.2.0.2", 53))
            exchange(client, ("10.1.0.1", 53), marker)
        sysctl("ipv4/ip_forward", 1)
        client.sendto(b"forwarded", ("10.2.0.2", 53))
        assert server.recv(99) == b"forwarded"
    assert connect(a, ("10.2.0.2", 80), at_far) == ("10.1.0.2", "10.2.0.2")
    assert error_of(a, ("10.7.0.1", 80)) == "ENETUNREACH"


def nat_changes_addresses_both_ways():
    rules(
        "nat",
        ":PUBLISHED - [0:0]; -A PREROUTING -m addrtype --dst-type LOCAL -j PUBLISHED; "
        "-A OUTPUT -m addrtype --dst-type LOCAL -j PUBLISHED; "
        "-A PUBLISHED -p tcp -m multiport --dports 8080,8090:8099 -j DNAT --to-destination 10.1.0.3:80; "
        "-A OUTPUT -d 127.0.0.11/32 -p udp -m udp --dport 53 -j DNAT --to-destination 127.0.0.11:5353; "
        "-A PREROUTING -p tcp -m tcp --dport 3128 -j REDIRECT --to-ports 80; "
        "-A POSTROUTING -s 10.1.0.0/24 ! -o br0 -m comment --comment out -j MASQUERADE; "
        "-A POSTROUTING -p tcp -m tcp --dport 82 -j SNAT --to-source 10.1.0.9; "
        "-A POSTROUTING -s 127.0.0.0/8 -o br0 -j MASQUERADE",
    )
    assert connect(a, ("10.2.0.2", 80), at_far) == ("10.2.0.1", "10.2.0.2")
    assert connect(far, ("10.2.0.1", 8095), at_b) == ("10.2.0.2", "10.1.0.3")
    assert connect(a, ("10.2.0.2", 3128), at_router) == ("10.1.0.2", "10.1.0.1")
    ip("address add 10.1.0.9/24 dev br0")
    with new_socket(b, port=82) as server:
        assert connect(far, ("10.1.0.3", 82), server) == ("10.1.0.9", "10.1.0.3")
    sysctl("ipv4/conf/br0/route_localnet", 1)
    assert connect(router, ("127.0.0.1", 8080), at_b) == ("10.1.0.1", "10.1.0.3")
    with new_socket(router, socket.SOCK_DGRAM) as client, new_socket(router, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.11", 5353))
        exchange(client, ("127.0.0.11", 53), server)
    with new_socket(far, socket.SOCK_DGRAM, 53) as server:
        clients = [new_socket(namespace, socket.SOCK_DGRAM, 4000) for namespace in (a, b)]
        first, second = (exchange(client, ("10.2.0.2", 53), server) for client in clients)
        assert first == ("10.2.0.1", 4000) and second[0] == "10.2.0.1" and second != first
        assert exchange(clients[1], ("10.2.0.2", 53), server) == second
    sysctl("ipv4/ping_group_range", "0 0", a)
    with inside(a), socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as ping:
        ping.sendto(struct.pack("!BBHHH", 8, 0, 0, 0, 1), ("10.2.0.2", 0))
        assert ping.recvfrom(99)[1][0] == "10.2.0.2"


def filters_drop_and_reject():
    rules(
        "filter",
        ":FORWARD DROP [0:0]; -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT; -A FORWARD -i br0 -j ACCEPT; "
        "-A FORWARD -p tcp -m tcp --dport 81 -j REJECT --reject-with icmp-host-unreachable; -A FORWARD -j DROP; "
        "-A OUTPUT -p udp -m udp --dport 7 -j DROP",
    )
    assert connect(a, ("10.2.0.2", 80), at_far)
    assert error_of(far, ("10.1.0.3", 81)) == "EHOSTUNREACH"
    with new_socket(router, socket.SOCK_DGRAM) as client:
        try:
            raise AssertionError(client.sendto(b"", ("10.2.0.2", 7)))
        except PermissionError:
            pass
    with new_socket(far) as client:
        client.setblocking(False)
        assert client.connect_ex(("10.1.0.3", 80)) == errno.EINPROGRESS
        until(lambda: dropped("FORWARD") > 0)
        assert select.select([], [client], [], 0)[1] == []
        # The SYN is sent again.
        succeed("iptables-nft -I FORWARD 2 -m conntrack --ctstate NEW -d 10.1.0.3 -j ACCEPT")
        select.select([], [client], [])
        assert client.getpeername() == ("10.1.0.3", 80) and at_b.accept()


def rules_are_listed_and_checked():
    for change in "-N one", "-N two", "-A one -j two", "-A INPUT -p icmp -j one", "-E two other", "-R INPUT 1 -i va+ -j one":
        succeed(f"iptables-nft {change}")
    refuses("iptables-nft -A other -j one", "Too many links")
    refuses("iptables-nft -X other", "busy")
    refuses("iptables-nft -t nat -A PUBLISHED -j MASQUERADE", "")
    refuses("iptables-nft -C INPUT -j one", "Bad rule")
    listed = [line for line in succeed("iptables-nft -S").splitlines() if "one" in line]
    assert listed == ["-N one", "-A INPUT -i va+ -j one", "-A one -j other"], listed
    for change in "-D INPUT -i va+ -j one", "-F one", "-X one", "-X other":
        succeed(f"iptables-nft {change}")


def nft_has_sets_and_maps():
    ruleset = """table inet test {
        set refused { type ipv4_addr; flags interval; elements = { 127.0.1.0/24, 127.0.3.1-127.0.3.5 } }
        chain unreachable { reject with icmpx host-unreachable; }
        chain filtering {
            type filter hook output priority filter; policy accept;
            ip daddr @refused tcp dport != { 22, 443 } reject with icmpx no-route
            ip daddr . tcp dport vmap { 127.0.2.1 . 80 : jump unreachable, 127.0.2.2 . 80 : accept }
        }
        chain translating {
            type nat hook output priority -100; policy accept;
            dnat ip to tcp dport map { 7000 : 127.0.0.9 }
        }
    }"""
    succeed("nft -f -", ruleset)
    listed = succeed("nft list table inet test")
    assert listed.replace(";", "").split() == ruleset.replace(";", "").split(), listed
    assert error_of(router, ("127.0.1.7", 80)) == error_of(router, ("127.0.3.5", 80)) == "ENETUNREACH"
    assert error_of(router, ("127.0.1.7", 22)) == "ECONNREFUSED"
    assert error_of(router, ("127.0.2.1", 80)) == "EHOSTUNREACH"
    assert connect(router, ("127.0.3.6", 80), at_router) and connect(router, ("127.0.2.2", 80), at_router)
    with new_socket(router, port=7000) as server:
        assert connect(router, ("127.0.0.2", 7000), server)[1] == "127.0.0.9"
    succeed("nft delete element inet test refused { 127.0.1.0/24 }")
    assert connect(router, ("127.0.1.7", 80), at_router)
    refuses("nft delete set inet test refused", "busy")
    refuses("nft delete chain inet test unreachable", "busy")
    succeed("nft -f -", "flush chain inet test filtering; delete chain inet test unreachable; delete set inet test refused")


def a_socket_keeps_to_its_device():
    with new_socket(router, socket.SOCK_STREAM) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"far")
        assert server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"far\0"
        server.bind(("", 88))
        server.listen()
        assert connect(far, ("10.2.0.1", 88), server)
        assert error_of(a, ("10.1.0.1", 88)) == "ECONNREFUSED"


def a_veth_ends_with_either_namespace():
    with inside(router), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as monitor:
        short_lived = attach("short", "10.3.0.2", "10.3.0.1")
        monitor.bind((0, 1))
        os.close(short_lived)
        # RTM_DELLINK
        while struct.unpack_from("H", message := monitor.recv(9999), 4) != (17,):
            pass
    assert b"short\0" in message and "10.3.0.0" not in succeed("ip route")
    ip("link delete br0")
    assert "master" not in link("va")


links_and_routes_are_listed()
an_address_keeps_its_prefix_scope_and_label()
a_write_needs_the_rights_of_the_sockets_opener()
a_bridge_joins_its_ports()
ipv6_crosses_it_too()
links_count_what_they_carry()
a_router_forwards_only_when_told()
nat_changes_addresses_both_ways()
filters_drop_and_reject()
rules_are_listed_and_checked()
nft_has_sets_and_maps()
a_socket_keeps_to_its_device()
a_veth_ends_with_either_namespace()
print("passed")
