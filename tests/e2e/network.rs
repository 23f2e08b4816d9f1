//! Sockets inside the sandbox, and the ways in and out.
//!
//! Whatever has a way out runs in namespaces of its own, where nothing exists but the servers of `world.py`.

use crate::harness::*;
use serde_json::json;

const PROLOGUE: &str = r#"
PATH=$PATH:/usr/sbin:/sbin
cloison() { "$BINARY" --platform "$PLATFORM" --root ../state "$@"; }
await() { until "$@" >/dev/null 2>&1; do sleep 0.05; done; }
ip link set lo up
for address in 192.0.2.10 192.0.2.53 10.1.1.1; do ip address add $address dev lo; done
echo nameserver 192.0.2.53 >../resolv.conf; mount --bind ../resolv.conf /etc/resolv.conf
echo 192.0.2.10 listed.test >../hosts; mount --bind ../hosts /etc/hosts
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout ../key.pem \
    -addext 'subjectAltName=DNS:files.test,DNS:other.test' -out certificate.pem 2>/dev/null
python3 ../world.py 2>../world.log
echo hello >page; : >../seen
"#;

/// Runs a host script beside the servers, which serve the workspace. All of it ends with the script.
pub fn in_world(scene: &Scene, script: &str) -> Outcome {
    scene.write("../world.py", include_str!("world.py"));
    let mut command = scene.host("unshare");
    command.args((scene.uid != 0).then_some("--map-root-user"));
    command.args([
        "--net",
        "--pid",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-ec",
        &format!("{PROLOGUE}{script}"),
    ]);
    run(command.env("BINARY", &scene.binary).env("PLATFORM", scene.platform))
}

/// What cloison said, without its name.
pub fn refusals(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix("cloison: ")).collect()
}

test!(loopback_behaves_as_on_linux, ignore = "needs ip, curl and openssl", |scene| {
    scene.write("sockets.py", include_str!("../guests/sockets.py"));
    in_world(scene, "python3 sockets.py; cloison do python3 sockets.py").output();
});

test!(tools_see_interfaces_and_sockets, ignore = "needs ip, curl and openssl", |scene| {
    let shown = scene.shell(
        "PATH=$PATH:/usr/sbin; ip -brief address | xargs; ping -qc1 ::1 | grep -o '1 received'
         python3 -c 'import os, socket; s = socket.create_server((\"\", 8000)); os.system(\"ss -Htln | xargs\")'
         unshare -Urn sh -c 'ip -brief link | xargs; ip link set lo up; ip address add 10.0.0.1/8 dev lo; ip -4 -brief address | xargs'",
    );
    let expected = [
        "lo UNKNOWN 127.0.0.1/8 ::1/128",
        "1 received",
        "LISTEN 0 0 0.0.0.0:8000 0.0.0.0:*",
        "lo DOWN 00:00:00:00:00:00 <LOOPBACK>",
        "lo UNKNOWN 127.0.0.1/8 10.0.0.1/8",
    ];
    assert_eq!(shown.lines().collect::<Vec<_>>(), expected);
});

seccomp_test!(pip_and_git_work_by_allowed_name_alone, ignore = "needs ip, curl and openssl", |scene| {
    let outcome = in_world(
        scene,
        r#"
        mkdir -p simple/tiny wheel/tiny-1.dist-info; cd wheel; echo 'print("installed")' >tiny.py
        printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >tiny-1.dist-info/METADATA; : >tiny-1.dist-info/RECORD
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.dist-info/WHEEL
        python3 -m zipfile -c ../simple/tiny/tiny-1-py3-none-any.whl *; cd ..
        git init -q source; git -C source -c user.name=a -c user.email=a@b commit -qm cloned --allow-empty
        git -C source update-server-info
        pip='python3 -m pip --isolated -q install --retries 0 --disable-pip-version-check --cert certificate.pem
             -i https://files.test/simple --target site tiny'
        clone='git clone -q http://Git.Test./source/.git copy'
        cloison do $pip || echo no pip
        cloison do --allow-host files.test $clone || echo no git
        cat ../seen
        cloison do --allow-host files.test:443 $pip; python3 site/tiny.py
        cloison do --allow-host '*.test' $clone; git -C copy log --format=%s"#,
    );
    let expected = ["files.test", "git.test"]
        .map(|name| format!("refused to look up {name}; to allow it, add --allow-host {name}"));
    assert_eq!(refusals(&outcome), expected, "{outcome:#?}");
    assert_eq!(outcome.output(), "no pip\nno git\ninstalled\ncloned");
});

seccomp_test!(a_rule_by_name_allows_no_other_name_or_port, ignore = "needs ip, curl and openssl", |scene| {
    let outcome = in_world(
        scene,
        r#"
        cloison do --allow-host files.test:80 --allow-host files.test:443 --allow-host listed.test:80 sh -c '
            get() { curl -s --cacert certificate.pem "$@" || echo failed; }
            get listed.test/page; get https://files.test/page
            get files.test/page --next -s -H "Host: other.test" files.test/page
            get --connect-to other.test:443:files.test:443 https://other.test/page
            get files.test:7; get files.test:7; get 192.0.2.53'
        sort -u ../seen"#,
    );
    let expected = [
        "refused a request for other.test sent to 192.0.2.10:80; to allow it, add --allow-host other.test:80",
        "refused a request for other.test sent to 192.0.2.10:443; to allow it, add --allow-host other.test:443",
        "refused to reach files.test:7; to allow it, add --allow-host files.test:7",
        "refused to reach 192.0.2.53:80; to allow it, add --allow-host 192.0.2.53:80",
    ];
    assert_eq!(refusals(&outcome), expected, "{outcome:#?}");
    let seen = "lookup files.test\nrequest files.test\nrequest listed.test";
    assert_eq!(outcome.output(), format!("{}{}{seen}", "hello\n".repeat(3), "failed\n".repeat(5)));
});

seccomp_test!(an_internal_address_needs_a_rule_of_its_own, ignore = "needs ip, curl and openssl", |scene| {
    let outcome = in_world(
        scene,
        r#"
        urls='files.test inside.test loop.test [::ffff:10.1.1.1] 127.0.0.1'
        try() { cloison do "$@" sh -fc "for url in $urls; do curl -gs \$url/page || echo -; done" | xargs; }
        try --allow-host '*.test'
        try --network open 2>/dev/null
        try --network open --allow-host 10.0.0.0/8 --allow-host 127.0.0.1:80"#,
    );
    let expected = [("inside", "10.1.1.1:80"), ("loop", "127.0.0.1:80")].map(|(name, to)| {
        format!("refused to reach {name}.test at {to}, which is not a public address; to allow it, add --allow-host {to}")
    });
    assert_eq!(refusals(&outcome), expected, "{outcome:#?}");
    assert_eq!(outcome.output(), "hello - - - -\nhello - - - -\nhello hello hello hello hello");
});

seccomp_test!(localhost_means_the_hosts_loopback, ignore = "needs ip, curl and openssl", |scene| {
    let outcome = in_world(
        scene,
        r#"python3 -m http.server -b ::1 81 >/dev/null 2>&1 & await curl -g '[::1]:81'
        urls='localhost:80 localhost:81 127.0.0.1:80 [::1]:81'
        try() { cloison do "$@" sh -fc "for url in $urls; do curl -gs \$url/page || echo -; done" | xargs; }
        try --allow-host localhost:80; try --allow-host localhost:81; try --allow-host localhost"#,
    );
    assert_eq!(outcome.output(), "hello - hello -\n- hello - hello\nhello hello hello hello");
});

seccomp_test!(
    the_hosts_name_servers_and_hosts_file_are_read_again,
    ignore = "needs ip, curl and openssl",
    |scene| {
        let outcome = in_world(
            scene,
            r#"mkfifo ask told; echo nameserver 127.0.0.1 >../resolv.conf
        cloison do --allow-host files.test sh -c 'while read _; do echo "<$(getent ahostsv4 files.test | head -c10)>"; done' <ask >told &
        exec 3>ask 4<told; look() { echo >&3; read answer <&4; echo $answer; }
        look; echo nameserver 192.0.2.53 >../new; mount --bind ../new /etc/resolv.conf
        look; echo 192.0.2.11 files.test >../hosts
        look; echo 192.0.2.12 files.test >../hosts; look"#,
        );
        assert_eq!(outcome.output(), "<>\n<192.0.2.10>\n<192.0.2.11>\n<192.0.2.12>");
    }
);

test!(any_protocol_passes_and_bad_bytes_get_errors, ignore = "needs ip, curl and openssl", |scene| {
    scene.write(
        "client.py",
        r#"
import os, socket, threading
def outcome(call):
    try: return call()
    except OSError as error: return type(error).__name__
stream, data = socket.create_connection(("files.test", 7)), b"\0" + os.urandom(3_000_000)
threading.Thread(target=lambda: (stream.sendall(data), stream.shutdown(socket.SHUT_WR))).start()
print(stream.recv(1, socket.MSG_PEEK), stream.makefile("rb").read() == data)
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.sendto(b"echo", ("files.test", 7)); print(*udp.recvfrom(9))
udp.sendto(b"\0\1\1\0\0\1\0\0\0\0\0\0\xff", ("127.0.0.53", 53)); print(udp.recv(99)[3])
print(outcome(lambda: udp.sendto(b"x", ("192.0.2.53", 9))))
udp.connect(("files.test", 9)); udp.send(b"x"); print(outcome(lambda: udp.recv(9)))
print(outcome(lambda: socket.create_connection(("files.test", 9))))
tls = socket.create_connection(("files.test", 7))
tls.send(b"\x16\3\1\0\5\1\0\0\1x"); print(outcome(lambda: tls.recv(9)))
for length in range(275, 281):
    framed, message = socket.create_connection(("files.test", 7)), length.to_bytes(4, "little").ljust(length, b"\1")
    framed.sendall(message); assert framed.makefile("rb").read(length) == message
cut = socket.create_connection(("files.test", 10)); cut.send(b"\0"); print(outcome(lambda: cut.recv(9)))"#,
    );
    let expected = "b'\\x00' True\nb'echo' ('192.0.2.10', 7)\n1\nPermissionError\nConnectionRefusedError\n\
                    ConnectionRefusedError\nConnectionResetError\nConnectionResetError";
    assert_eq!(in_world(scene, "cloison do --allow-host files.test python3 client.py").output(), expected);
});

seccomp_test!(
    what_hides_its_name_needs_a_rule_for_the_address,
    ignore = "needs ip, curl and openssl",
    |scene| {
        scene.write(
            "client.py",
            r#"
import socket
for name in "files.test", "inside.test":
    stream = socket.create_connection((name, 7))
    stream.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    try: print(name, stream.makefile("rb").read(24)[-6:-4].decode())
    except ConnectionResetError: pass
udp = socket.socket(type=socket.SOCK_DGRAM)
for name, error in ("files.test", PermissionError), ("inside.test", ConnectionRefusedError):
    udp.connect((name, 443))
    try: udp.send(b"\xc0 any version"); udp.recv(9)
    except error: print(error.__name__)"#,
        );
        let outcome =
            in_world(scene, "cloison do --allow-host '*.test' --allow-host 10.1.1.1 python3 client.py");
        let expected = [("HTTP/2 without TLS", 7), ("QUIC", 443)].map(|(what, port)| {
            format!(
                "refused {what} sent to 192.0.2.10:{port}; to allow it, add --allow-host 192.0.2.10:{port}"
            )
        });
        assert_eq!(refusals(&outcome), expected, "{outcome:#?}");
        assert_eq!(outcome.output(), "inside.test SM\nPermissionError\nConnectionRefusedError");
    }
);

seccomp_test!(a_peer_can_tell_a_reset_from_an_end, ignore = "needs ip, curl and openssl", |scene| {
    scene.write(
        "client.py",
        r#"
import socket, struct, sys
for name in "whole", "linger", "unread", "peeked":
    with socket.create_connection((sys.argv[1], 11)) as stream:
        stream.send(b"\0" + name.encode())
        stream.recv(1 if name == "unread" else 2, socket.MSG_PEEK if name == "peeked" else 0)
        if name == "linger": stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
sys.stdin.read()"#,
    );
    let outcome = in_world(
        scene,
        r#"
        count() { grep -ac 'ended\|reset' ../seen || :; }
        try() {
            until [ $(count) = 4 ]; do sleep 0.02; done | "$@"
            grep -av lookup ../seen | tr -d '\0' | sort | xargs; : >../seen
        }
        try python3 client.py 192.0.2.10
        try cloison do --allow-host 192.0.2.10 python3 client.py 192.0.2.10
        try cloison do --allow-host files.test python3 client.py files.test"#,
    );
    assert_eq!(outcome.output(), ["linger reset peeked reset unread reset whole ended"; 3].join("\n"));
});

seccomp_test!(a_peer_that_stops_reading_holds_nothing_up, ignore = "needs ip, curl and openssl", |scene| {
    scene.write(
        "client.py",
        r#"
import socket, sys
stream, sent = socket.create_connection(("files.test", 8), timeout=1), 0
try:
    while sent < 64 << 20: sent += stream.send(bytes(1 << 16))
except TimeoutError: print("stalled", flush=True)
stream.close(); sys.stdin.read()"#,
    );
    let outcome = in_world(
        scene,
        r#"
        mkfifo ../go; cloison do --allow-host files.test python3 client.py <../go >../output & exec 3>../go
        await grep stalled ../output
        await sh -c '! ss -Htn state established dport = 8 | grep .'
        exec 3>&-; wait $!; cat ../output"#,
    );
    assert_eq!(outcome.output(), "stalled");
});

seccomp_test!(a_guest_cannot_pose_as_the_name_server, ignore = "needs ip, curl and openssl", |scene| {
    let script = "python3 -c 'import socket
for port in 54, 53:
    try: socket.socket(type=socket.SOCK_DGRAM).bind((\"\", port)); print(port)
    except OSError as error: print(error.strerror)'";
    let mut config = crate::bundles::bundle(scene, script);
    config["linux"] =
        json!({"namespaces": [{"type": "network"}], "sysctl": {"net.ipv4.ip_unprivileged_port_start": "0"}});
    scene.write("resolv.conf", "nameserver 127.0.0.11\n");
    let mount = json!({"destination": "/etc/resolv.conf", "source": "resolv.conf", "options": ["bind"]});
    config["mounts"].as_array_mut().unwrap().push(mount);
    scene.write("config.json", config.to_string());
    let outcome = in_world(scene, "cloison run --allow-host files.test one");
    assert_eq!(outcome.output(), "54\nAddress already in use");
});

seccomp_test!(the_gofer_holds_only_so_many_sockets, ignore = "needs ip, curl and openssl", |scene| {
    scene.write(
        "client.py",
        r#"
import errno, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
held = []
try:
    while True: held.append(socket.create_connection(("127.0.0.53", 53)))
except OSError: print(len(held))"#,
    );
    assert_eq!(in_world(scene, "cloison do --allow-host files.test python3 client.py").output(), "2048");
});

test!(
    nginx_serves_a_thousand_clients_inside_and_on_a_published_port,
    ignore = "needs nginx and wrk",
    |scene| {
        // The run ends after so many responses, however long they take.
        scene.write(
            "enough.lua",
            "local ffi, count = require 'ffi', 0
         ffi.cdef 'int getpid(); int kill(int, int);'
         function response() count = count + 1; if count == 2000 then ffi.C.kill(ffi.C.getpid(), 2) end end",
        );
        scene.write(
        "nginx.conf",
        "daemon off; pid /tmp/pid; worker_processes 2; worker_rlimit_nofile 4096; events { worker_connections 4000; }
         http { access_log off; sendfile on; client_body_temp_path /tmp/1; proxy_temp_path /tmp/2; fastcgi_temp_path /tmp/3;
                uwsgi_temp_path /tmp/4; scgi_temp_path /tmp/5; server { listen 127.0.0.1:8000; root .; } }",
    );
        let outcome = in_world(
            scene,
            r#"
        mkfifo ../go; load='ulimit -n 4096; wrk -t1 -c1000 -d80s --timeout 80s -s enough.lua'
        cloison do --user 1000 --publish 9000:8000 sh -c "
            nginx -p . -c nginx.conf -e stderr & read go; $load http://127.0.0.1:8000/page" <../go &
        exec 3>../go
        await curl -f 127.0.0.1:9000/page; curl -s 127.0.0.1:9000/page
        curl -s 192.0.2.10:9000/page || echo private
        sh -c "$load http://127.0.0.1:9000/page"; echo >&3; wait $!"#,
        );
        assert_eq!(outcome.stderr, "");
        let output = outcome.output();
        assert!(
            output.starts_with("hello\nprivate\n") && output.matches("Requests/sec").count() == 2,
            "{output}"
        );
        assert!(
            !["Socket errors", "Non-2xx", " 0 requests in"].iter().any(|trouble| output.contains(trouble)),
            "{output}"
        );
    }
);

seccomp_test!(bad_flags_are_refused_before_anything_starts, ignore = "needs ip, curl and openssl", |scene| {
    for (flag, value) in [("--allow-host", "a.*.test"), ("--allow-host", "10.0.0.1/8"), ("--publish", "80")] {
        let outcome = scene.run(&["do", flag, value, "touch", "ran"]);
        assert!(outcome.status == Some(125) && outcome.stderr.contains(value), "{outcome:#?}");
    }
    in_world(scene, "cloison do --publish 80:80 touch ran")
        .assert_refused(125, "cannot publish on 127.0.0.1:80");
    assert!(!scene.path("ran").exists());
});

test!(a_container_lives_in_its_network_namespace, ignore = "needs ip, curl and openssl", |scene| {
    let script = "read go; ip -4 -brief address show eth0 | xargs; ip -4 route show default | xargs
        curl -s files.test/page; ping -qc1 10.9.0.1 | grep -o '1 received'
        python3 -c 'import socket
udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind((\"\", 5000))
client, peer = socket.create_server((\"\", 80)).accept(); client.send(peer[0].encode()); udp.sendto(*udp.recvfrom(9))'";
    let mut config = crate::bundles::bundle(scene, script);
    config["process"]["env"] = json!(["PATH=/usr/bin:/usr/sbin"]);
    config["process"]["user"] = json!({"uid": 1000, "gid": 1000});
    // Debian's ping has this file capability, and cannot be executed where it is out of bounds.
    config["process"]["capabilities"] = json!({"bounding": ["CAP_NET_RAW"]});
    config["linux"] =
        json!({"namespaces": [{"type": "network"}], "sysctl": {"net.ipv4.ip_unprivileged_port_start": "0"}});
    let files = [
        json!({"destination": "/etc/resolv.conf", "source": "../resolv.conf", "options": ["bind"]}),
        json!({"destination": "/dev", "type": "tmpfs"}),
    ];
    config["mounts"].as_array_mut().unwrap().extend(files);
    scene.write("config.json", config.to_string());
    config["process"]["args"] =
        json!(["sh", "-c", "curl -s files.test/page; curl -s other.test/page || echo narrowed"]);
    config["linux"] = json!({"namespaces": [{"type": "network", "path": "/proc/PID/ns/net"}]});
    scene.write("joining.json", config.to_string());
    // What an engine's hook does, with the pid that the container's state gives.
    let outcome = in_world(
        scene,
        r#"
        mkfifo ../go; cloison run one <../go >../output & exec 3>../go
        await grep -r pid ../state; pid=$(grep -rhoP '"pid": ?\K\d+' ../state)
        ip link add outer type veth peer name eth0 netns $pid; ip address add 10.9.0.1/24 dev outer; ip link set outer up
        nsenter -t $pid -n sh -c 'ip address add 10.9.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.9.0.1'
        await sh -c "nsenter -t $pid -n ip link show eth0 | grep 'state UP'"
        sed s/PID/$pid/ joining.json >config.json; cloison run --allow-host files.test two
        echo >&3; await sh -c "nsenter -t $pid -n ss -Htln | grep :80"
        python3 -c 'import socket
print(socket.create_connection(("10.9.0.2", 80)).recv(99).decode())
udp = socket.socket(type=socket.SOCK_DGRAM); udp.sendto(b"echo", ("10.9.0.2", 5000)); print(udp.recv(9).decode())'
        wait $!; cat ../output"#,
    );
    let inside = "eth0 UP 10.9.0.2/24\ndefault via 10.9.0.1 dev eth0\nhello\n1 received";
    assert_eq!(outcome.output(), format!("hello\nnarrowed\n10.9.0.1\necho\n{inside}"));
});
