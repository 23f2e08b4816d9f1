//! The proxy to guests' ports.

use super::envd::bash;
use super::*;
use std::io::{BufRead, BufReader, Write};

/// It listens on the address and port that it is given, and answers a request with its head. After an upgrade it echoes.
pub const GUEST: &str = r#"
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **arguments) {
    struct sockaddr_in address = {AF_INET, htons(atoi(arguments[2])), {inet_addr(arguments[1])}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 8)) return 1;
    dprintf(1, "ready\n");
    for (int peer; (peer = accept(listener, 0, 0)) >= 0; close(peer)) {
        char head[4096] = "";
        for (int at = 0; !strstr(head, "\r\n\r\n") && read(peer, head + at, 1) == 1;) at++;
        if (!strstr(head, "Upgrade: websocket")) {
            dprintf(peer, "HTTP/1.0 201 Created\r\nKeep-Alive: x\r\nX-Guest: yes\r\n\r\n%s", head);
            continue;
        }
        dprintf(peer, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
        for (int size; (size = read(peer, head, sizeof head)) > 0 && write(peer, head, size) == size;);
    }
}
"#;

seccomp_test!(requests_and_upgrades_reach_a_guest_that_has_no_network, |scene| {
    scene.compile(GUEST);
    store_image(scene, [Layer::new().program("bin/guest", std::fs::read(scene.path("guest")).unwrap())]);
    let server = Server::start_again(scene, &[]);
    let start = |options| {
        let sandbox = server.create(options);
        for arguments in ["127.0.0.1 8001", "0.0.0.0 8002"] {
            server.envd(&sandbox).start(bash(&format!("guest {arguments}"))).1.read_until("ready");
        }
        sandbox
    };
    let get = |sandbox: &Sandbox, port| {
        send(server.request_in(sandbox, port, "GET", "/a?b=c").header("TE", "x"), "")
    };

    let sandbox = start(json!({}));
    for port in [8001, 8002] {
        let reply = get(&sandbox, port);
        let head = reply.text();
        assert!(
            reply.status == 201
                && reply.headers["x-guest"] == "yes"
                && !reply.headers.contains_key("keep-alive")
        );
        assert!(head.starts_with("GET /a?b=c HTTP/1.1\r\n"), "{head}");
        assert!(!head.contains(&sandbox.token) && !head.contains("\nTe:"), "{head}");
    }
    get(&sandbox, 8003).assert_error(502, "port is not open");

    let mut socket = std::net::TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
    let host = format!("8001-{}.{}", sandbox.id, sandbox.created["domain"].as_str().unwrap());
    write!(socket, "GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        .unwrap();
    let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map(Result::unwrap);
    let head = Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty()));
    assert!(head[0].contains("101") && head.contains(&"upgrade: websocket".into()), "{head:?}");
    socket.write_all(b"echo\n").unwrap();
    assert_eq!(lines.next().unwrap(), "echo");
    server.call("DELETE", &sandbox.path(""), Value::Null).expect(204);
    assert_eq!(lines.next(), None);

    let sandbox =
        start(json!({"network": {"maskRequestHost": "inside:${PORT}", "exposeLocalhostPorts": false}}));
    get(&sandbox, 8001).assert_error(502, "port is not open");
    assert!(get(&sandbox, 8002).text().contains("\nHost: inside:8002\r"));
});
