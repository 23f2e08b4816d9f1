//! Interfaces, routes and netfilter rules that guests make.

use crate::harness::*;
use crate::network::{in_world, refusals};
use std::time::Duration;

const SCRIPT: &str = include_str!("../guests/virtual_network.py");

seccomp_test!(bridges_routes_and_rules_behave_as_on_linux, ignore = "needs ip, iptables and nft", |scene| {
    scene.write("virtual_network.py", SCRIPT);
    let command = "unshare -Urn python3 virtual_network.py";
    assert_eq!(scene.host_shell(command).output(), "passed");
    assert_eq!(scene.shell(command), "passed");
});

#[test]
#[ignore = "needs ip, iptables and nft"]
fn they_come_back_from_a_snapshot() {
    Scene::as_self("seccomp", |scene| {
        scene.write("virtual_network.py", SCRIPT);
        let script = "unshare -Urn python3 /in/virtual_network.py";
        let (outcome, restores) = scene.run_with_restores(&[], script, Duration::from_millis(600));
        assert_eq!((&*outcome.output(), restores > 0), ("passed", true));
    });
}

/// Makes the namespace `box` behind a bridge, as a container engine would.
const CONTAINER: &str = r#"
PATH=$PATH:/usr/sbin:/sbin
ip netns add box; echo 1 >/proc/sys/net/ipv4/ip_forward
printf '%s\n' 'link add br0 type bridge' 'address add 172.17.0.1/16 dev br0' 'link set br0 up' \
  'link add veth0 up master br0 type veth peer name eth0 netns box' | ip -batch -
printf '%s\n' 'link set lo up' 'address add 172.17.0.2/16 dev eth0' 'link set eth0 up' \
  'route add default via 172.17.0.1' | ip -n box -batch -
iptables-nft -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o br0 -j MASQUERADE
inside() { nsenter --net=/run/netns/box unshare -m sh -c 'mount --bind /run/systemd/resolve/resolv.conf /etc/resolv.conf; "$@"' sh "$@"; }
"#;

seccomp_test!(
    a_container_has_the_sandboxs_rules_and_name_server,
    ignore = "needs ip, iptables, curl and openssl",
    |scene| {
        let guest = r#"
        inside curl -s files.test/page
        for url in other.test 192.0.2.53 172.17.0.1 127.0.0.1; do inside curl -s $url/page || echo failed; done
        iptables-nft -A FORWARD -p tcp -j REJECT; inside curl -s files.test/page || echo rejected
        awk '$1 == "eth0:" { print ($2 > 200 && $10 > 200) }' /proc/net/dev"#;
        scene.write("guest", [CONTAINER, guest].concat());
        let outcome = in_world(
        scene,
        "ip address add 172.17.0.1 dev lo
         cloison do --user 0 --allow-host files.test --allow-host localhost --allow-host 172.17.0.1 sh -e guest",
    );
        let expected = [
            "refused to look up other.test; to allow it, add --allow-host other.test",
            "refused to reach 192.0.2.53:80; to allow it, add --allow-host 192.0.2.53:80",
        ];
        assert_eq!(refusals(&outcome), expected, "{outcome:#?}");
        assert_eq!(outcome.output(), format!("hello\n{}rejected\n1", "failed\n".repeat(4)));
    }
);

seccomp_test!(
    a_published_port_follows_the_guests_rules,
    ignore = "needs ip, iptables, curl and openssl",
    |scene| {
        let guest = r#"
        iptables-nft -t nat -A PREROUTING -p tcp --dport 3000 -j DNAT --to-destination 172.17.0.2:80
        iptables-nft -A INPUT -i eth0 -p tcp --dport 3001 -j DROP
        for port in 3001 3002; do python3 -m http.server $port 2>/dev/null >&2 & done
        inside python3 -m http.server 80 2>/dev/null >&2 &
        for url in 172.17.0.2 127.0.0.1:3001 127.0.0.1:3002; do until curl -so /dev/null $url; do sleep 0.05; done; done
        touch ready; until [ -e over ]; do sleep 0.05; done"#;
        scene.write("guest", [CONTAINER, guest].concat());
        let outcome = in_world(
            scene,
            "cloison do --user 0 --publish 8000:3000 --publish 8001:3001 --publish 8002:3002 sh -e guest &
         await test -e ready
         for port in 8000 8001 8002; do curl -s 127.0.0.1:$port/page || echo failed; done
         touch over; wait $!",
        );
        assert_eq!(outcome.output(), "hello\nfailed\nhello");
    }
);

seccomp_test!(a_packet_that_meets_too_many_rules_is_dropped, ignore = "needs ip and nft", |scene| {
    let chain = |level: u32| format!("chain c{level} {{ {} }}\n", format!("jump c{};", level + 1).repeat(20));
    let chains: String = (0..10).rev().map(chain).collect();
    scene.write("rules", format!("table ip t {{ chain c10 {{ }}\n{chains} chain o {{ type filter hook output priority 0; jump c0; }}\n}}"));
    let script = "PATH=$PATH:/usr/sbin; unshare -Urn bash -c 'ip link set lo up; nft -f rules; echo >/dev/udp/127.0.0.1/9' 2>&1 || :";
    assert!(scene.shell(script).contains("Operation not permitted"));
});

seccomp_test!(
    a_full_routing_table_comes_back_from_a_snapshot,
    ignore = "needs ip, curl and openssl",
    |scene| {
        let routes: String =
            (0..1024).map(|it| format!("route add blackhole 10.{}.{}.0/24\n", it / 256, it % 256)).collect();
        scene.write(
            "batch",
            format!("link add eth0 up type bridge\n{routes}address add 172.20.0.1/24 dev eth0\n"),
        );
        let script = "PATH=$PATH:/usr/sbin; cloison do --user 0 --detach --name base >&2; cloison exec base -- ip -batch batch
        cloison snapshot save base full >&2
        cloison do --from full --publish 8000:80 -- sh -c 'ip route | grep -c -e black -e 172.20; ls /sys/class/net'";
        assert_eq!(in_world(scene, script).output(), "1025\neth0\neth1\nlo");
    }
);
