//! Two replicas on loopback, each with stores of its own, and a registry.

use super::envd::bash;
use super::lifetime::{CHECK, WORK};
use super::templates::{finish, read, request, status, step};
use super::*;
use crate::images::mock::{self, Registry};
use base64::Engine;
use rustix::process::Signal;
use std::io::{BufRead, BufReader, Write};

const KEY: &str = "e2b_the-key-of-the-clients";
/// The test has a network of its own.
const PEERS: [&str; 2] = ["127.0.0.1:7001", "127.0.0.1:7002"];

struct Cluster<'a> {
    scene: &'a Scene,
    registry: Registry,
}

impl<'a> Cluster<'a> {
    /// Only the replica whose disk is `home` has the image.
    fn new(scene: &'a Scene, layers: impl IntoIterator<Item = Layer>) -> Self {
        store_image(scene, layers);
        let keys = format!("umask 077; echo {KEY} >key; echo the-key-of-the-replicas >peer-key");
        scene.host_shell(&keys).output();
        Self { scene, registry: Registry::start() }
    }

    fn command(&self, number: usize, disk: &str, peer_key: &str) -> std::process::Command {
        self.command_at(PEERS[number], &PEERS, disk, peer_key)
    }

    fn command_at(&self, own: &str, list: &[&str], disk: &str, peer_key: &str) -> std::process::Command {
        let mut command = self.scene.host(&self.scene.binary);
        command.env("HOME", self.scene.outside.join(disk)).arg("--root").arg(self.state(disk));
        command.args(["serve", "--listen=127.0.0.1:0", "--key-file=key", "--peer-key-file", peer_key]);
        command.args(["--registry", &format!("{}/shared", self.registry.host), "--peer-listen", own]);
        command.args(list.iter().map(|peer| format!("--peer={peer}")));
        command
    }

    fn give_image(&self, disk: &str) {
        let mut tag = self.scene.cloison(&["image", "tag", "oci:../image", "test"]);
        run(tag.env("HOME", self.scene.outside.join(disk))).output();
    }

    fn state(&self, disk: &str) -> std::path::PathBuf {
        self.scene.outside.join(format!("{disk}.state"))
    }

    fn serve(&self, command: &mut std::process::Command) -> Server {
        let log = std::fs::File::options().append(true).create(true).open(self.scene.path("../serve.log"));
        let mut process = Running::start(command.stderr(log.unwrap()));
        let [url, _] = [(); 2].map(|()| process.line().split_once('=').unwrap().1.to_owned());
        Server { process, url, key: KEY.into() }
    }

    fn start(&self, number: usize, disk: &str, flags: &[&str]) -> Server {
        self.serve(self.command(number, disk, "peer-key").args(flags))
    }

    fn start_both(&self, flags: &[&str]) -> [Server; 2] {
        [self.start(0, "home", flags), self.start(1, "other", flags)]
    }

    /// The ids of the sandboxes that run on a disk.
    fn running(&self, disk: &str) -> Vec<String> {
        let mut list = self.scene.host(&self.scene.binary);
        let list = run(list.arg("--root").arg(self.state(disk)).args(["list", "--quiet"]));
        list.output().lines().map(String::from).collect()
    }

    fn tags(&self, kind: &str) -> usize {
        self.registry.files(&format!("shared/manifests/{kind}")).len()
    }

    fn has_anywhere(&self, text: &str) -> bool {
        self.registry
            .files("")
            .iter()
            .any(|(_, bytes)| bytes.windows(text.len()).any(|it| it == text.as_bytes()))
    }
}

fn working(server: &Server, mut options: Value) -> Sandbox {
    options["templateID"] = "test".into();
    let sandbox = server.create(options);
    server.envd(&sandbox).shell(WORK);
    sandbox
}

#[track_caller]
fn assert_intact(server: &Server, sandbox: &Sandbox) {
    assert_eq!(server.envd(sandbox).shell(CHECK).trim(), "sleep");
}

/// Follows the pages.
fn listed(server: &Server, query: &str) -> Vec<String> {
    let (mut ids, mut token) = (Vec::new(), String::new());
    loop {
        let reply = server.call("GET", &format!("/v2/sandboxes?{query}{token}"), Value::Null);
        ids.extend(
            reply.expect(200).as_array().unwrap().iter().map(|it| it["sandboxID"].as_str().unwrap().into()),
        );
        let Some(next) = reply.headers.get("x-next-token") else { return ids };
        token = format!("&nextToken={}", next.to_str().unwrap());
    }
}

fn replica_test(body: fn(&Scene)) {
    Scene::as_self("seccomp", body)
}

#[test]
fn any_replica_takes_any_request() {
    replica_test(|scene| {
        scene.compile(super::ports::GUEST);
        let guest = Layer::new().program("bin/guest", std::fs::read(scene.path("guest")).unwrap());
        let cluster = Cluster::new(scene, [guest]);
        let [owner, other] = cluster.start_both(&[]);
        let sandbox = working(&owner, json!({}));
        assert_intact(&other, &sandbox);
        assert_eq!(other.detail(&sandbox), owner.detail(&sandbox));

        // A stream goes on while its command runs.
        let (_, mut stream) = other.envd(&sandbox).start(bash("guest 127.0.0.1 8001"));
        stream.read_until("ready");
        let head = send(other.request_in(&sandbox, 8001, "GET", "/a?b=c"), "").text();
        assert!(head.starts_with("GET /a?b=c HTTP/1.1\r\n") && !head.contains(&sandbox.token), "{head}");
        let mut socket = std::net::TcpStream::connect(other.url.strip_prefix("http://").unwrap()).unwrap();
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket";
        write!(socket, "GET / HTTP/1.1\r\nHost: 8001-{}.localhost\r\n{upgrade}\r\n\r\n", sandbox.id).unwrap();
        let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map_while(Result::ok);
        assert!(Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty()))[0].contains("101"));
        socket.write_all(b"echo\n").unwrap();
        assert_eq!(lines.next().unwrap(), "echo");

        let signed = |method, operation: &str, body: &[u8]| {
            let subject = format!("/tmp/big:{operation}::{}", sandbox.token);
            let digest = ring::digest::digest(&ring::digest::SHA256, subject.as_bytes());
            let signature =
                base64::engine::general_purpose::STANDARD_NO_PAD.encode(digest).replace('+', "%2B");
            let request = other.request(method, &format!("/files?path=/tmp/big&signature=v1_{signature}"));
            send(request.header("Content-Type", "application/octet-stream"), body)
        };
        let data = vec![7; 3 << 20];
        signed("POST", "write", &data).expect(200);
        assert!(signed("GET", "read", b"").body == data);
        signed("GET", "write", b"").assert_error(401, "signature");

        // The owner checks the credentials.
        let stranger = Sandbox { token: "wrong".into(), ..sandbox.clone() };
        send(other.request_in(&stranger, 49983, "GET", "/envs"), "").expect(401);
        send(other.request("DELETE", &sandbox.path("")), "").expect(401);
        other.call("DELETE", &sandbox.path(""), Value::Null).expect(204);
        assert_eq!(lines.next(), None);
        other.call("GET", &sandbox.path(""), Value::Null).expect(404);
        other.health(&sandbox).expect(502);
    })
}

#[test]
fn a_full_replica_passes_creates_and_resumes_on() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let [first, second] = cluster.start_both(&["--max-sandboxes=2"]);
        // The second replica gets its image with this.
        let source = working(&first, json!({}));
        first.post(&source, "/snapshots", json!({"name": "saved"})).expect(201);
        first.post(&source, "/pause", Value::Null).expect(204);
        let create = |server: &Server, key: Option<&str>| {
            let request = server.request("POST", "/v2/sandboxes").header("X-API-Key", KEY);
            let request =
                key.into_iter().fold(request, |request, key| request.header("Idempotency-Key", key));
            send(request, json!({"templateID": "saved"}).to_string())
        };
        let made = [None, None, Some("once")].map(|key| Sandbox::of(create(&first, key).expect(201)));
        assert_eq!(cluster.running("other"), [made[2].id.clone()]);
        assert_intact(&first, &made[2]);
        for server in [&first, &second] {
            assert_eq!(create(server, Some("once")).expect(201)["sandboxID"], made[2].id);
        }

        let mut all = Vec::from_iter([&source].into_iter().chain(&made).map(|it| it.id.clone()));
        assert_eq!(listed(&second, "order=asc&limit=1"), all);
        all.reverse();
        assert_eq!(listed(&first, "limit=3"), all);
        assert_eq!(listed(&second, "state=paused"), [source.id.as_str()]);

        first.post(&source, "/connect", json!({})).expect(201);
        assert!(cluster.running("other").contains(&source.id));
        assert_intact(&first, &source);
        create(&first, None).assert_error(429, "--max-sandboxes");
        assert_eq!(listed(&first, "").len(), 4);
    })
}

#[test]
fn a_paused_sandbox_outlives_its_replica_and_a_killed_one_does_not_come_back() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let [lost, survivor] = cluster.start_both(&[]);
        let [resumed, killed] = [(); 2].map(|()| working(&lost, json!({})));
        let timed = working(&lost, json!({"autoPause": true, "autoResume": {"enabled": true}}));
        [&resumed, &killed]
            .iter()
            .for_each(|sandbox| _ = survivor.post(sandbox, "/pause", Value::Null).expect(204));
        let retention = json!({"pausedRetentionSeconds": 1234});
        survivor.call("PUT", &resumed.path("/paused-retention"), retention).expect(204);
        survivor.post(&timed, "/timeout", json!({"timeout": 0})).expect(204);
        eventually(|| cluster.tags("sandbox") == 3);
        lost.crash();

        // It is still listed, and may be running any of them.
        survivor.post(&resumed, "/connect", json!({})).assert_error(503, "127.0.0.1:7001 cannot be asked");
        survivor.call("GET", "/v2/sandboxes", Value::Null).expect(503);
        let replacement = cluster.start(0, "empty", &[]);
        eventually(|| listed(&survivor, "state=paused").len() == 3);
        assert_eq!(survivor.detail(&resumed)["pausedRetentionSeconds"], 1234);
        replacement.crash();
        // This one has no room, so the survivor takes them.
        let replacement = cluster.start(0, "full", &["--max-sandboxes=1"]);
        cluster.give_image("full");
        replacement.create(json!({"templateID": "test"}));
        replacement.post(&resumed, "/connect", json!({})).expect(201);
        [&resumed, &timed].iter().for_each(|sandbox| assert_intact(&replacement, sandbox));
        survivor.call("DELETE", &killed.path(""), Value::Null).expect(204);
        assert!(cluster.tags("sandbox") == 0 && !cluster.has_anywhere(&killed.token));

        // Its disk still has all three.
        replacement.crash();
        let returned = cluster.start(0, "home", &[]);
        returned.post(&killed, "/connect", json!({})).expect(404);
        returned.post(&resumed, "/connect", json!({})).expect(200);
        assert!(cluster.running("home").is_empty() && listed(&returned, "state=paused").is_empty());
        assert_eq!(scene.run(&["snapshot", "list", "-q"]).output(), "");
    })
}

#[test]
fn of_two_replicas_that_have_a_paused_sandbox_one_resumes_it() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let [first, second] = cluster.start_both(&[]);
        let sandbox = working(&first, json!({}));
        first.post(&sandbox, "/pause", Value::Null).expect(204);
        second.crash();
        scene.host_shell("rm -r ../other; cp -a ../home ../other").output();
        let second = cluster.start(1, "other", &[]);
        let mut statuses = std::thread::scope(|scope| {
            let connect = |server: &Server| server.post(&sandbox, "/connect", json!({})).status;
            [&first, &second].map(|server| scope.spawn(move || connect(server))).map(|it| it.join().unwrap())
        });
        statuses.sort_by_key(|status| *status != 201);
        assert!(matches!(statuses, [201, 200 | 503]), "{statuses:?}");
        assert_eq!([cluster.running("home"), cluster.running("other")].concat(), [sandbox.id.as_str()]);
        [&first, &second].iter().for_each(|server| assert_intact(server, &sandbox));
    })
}

#[test]
fn a_replica_that_is_told_to_stop_hands_its_sandboxes_over() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let [stopping, survivor] = cluster.start_both(&[]);
        let [running, paused] = [(); 2].map(|()| working(&stopping, json!({"timeout": 1000})));
        stopping.post(&paused, "/pause", Value::Null).expect(204);
        // Its resume makes an image of its own, which must travel too.
        stopping.post(&paused, "/connect", json!({"memory": false})).expect(201);
        stopping.post(&paused, "/pause", Value::Null).expect(204);
        let end = |detail: Value| humantime::parse_rfc3339(detail["endAt"].as_str().unwrap()).unwrap();
        let deadline = end(survivor.detail(&running));
        signal(stopping.process.child.id(), Signal::TERM);
        assert_eq!(stopping.process.finish().status, Some(0));
        assert!(cluster.running("home").is_empty() && cluster.tags("sandbox") == 2);

        let _replacement = cluster.start(0, "empty", &[]);
        // No client has paused it, so none needs to resume it.
        assert_intact(&survivor, &running);
        assert!(end(survivor.detail(&running)) < deadline + std::time::Duration::from_secs(100));
        survivor.health(&paused).expect(502);
        survivor.post(&paused, "/connect", json!({})).expect(201);
        assert_eq!(survivor.envd(&paused).shell(CHECK).trim(), "gone");
    })
}

#[test]
fn a_replica_that_is_stopping_waits_for_the_registry_until_a_second_signal() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let [first, second] = cluster.start_both(&[]);
        let sandbox = working(&first, json!({"timeout": 1000}));
        let stop_without_registry = |server: &Server| {
            let log = || std::fs::read_to_string(scene.path("../serve.log")).unwrap();
            let failures = || log().matches("cannot hand a sandbox over").count();
            let before = failures();
            cluster.registry.intercept(|_, _| mock::Reply::new(403, ""));
            signal(server.process.child.id(), Signal::TERM);
            eventually(|| failures() > before);
        };
        stop_without_registry(&first);
        cluster.registry.intercept(|_, reply| reply);
        assert_eq!(first.process.finish().status, Some(0));
        let replacement = cluster.start(0, "empty", &[]);
        assert_intact(&second, &sandbox);

        let (owner, _other) =
            if cluster.running("other").is_empty() { (replacement, second) } else { (second, replacement) };
        stop_without_registry(&owner);
        signal(owner.process.child.id(), Signal::TERM);
        assert_eq!(owner.process.finish().status, Some(125));
    })
}

#[test]
fn a_new_replica_finds_the_sandboxes_of_one_that_has_left_the_list() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let start = |own, disk| cluster.serve(&mut cluster.command_at(own, &PEERS[..1], disk, "peer-key"));
        let (_listed, unlisted) = (start(PEERS[0], "other"), start(PEERS[1], "home"));
        let sandbox = working(&unlisted, json!({}));
        assert_intact(&start("127.0.0.1:7003", "third"), &sandbox);
    })
}

#[test]
fn templates_are_the_same_on_every_replica() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        cluster.give_image("other");
        let [first, second] = cluster.start_both(&[]);
        let build = |text: &str| {
            let path = request(&first, "app");
            let offer = second.call("GET", "/templates/app/files/hash", Value::Null).expect(201);
            let upload = offer["url"].as_str().unwrap();
            // The URL is of the replica that offered it.
            let other = if upload.starts_with(&first.url) { &second } else { &first };
            let files = Layer::new().file("file", text).tar();
            send(other.request("PUT", &upload[upload.find("/uploads").unwrap()..]), files).expect(200);
            let recipe = json!({"fromImage": "test", "steps": [step("COPY", &["file", "/file"])], "startCmd": "sleep 1000", "readyCmd": "true"});
            assert_eq!(finish(&second, &path, recipe)["status"], "ready");
        };
        for text in ["one", "two"] {
            build(text);
            assert_eq!([&first, &second].map(|server| read(server, "app", "/file")), [text; 2]);
        }
        assert_eq!([cluster.tags("template"), cluster.tags("build")], [1, 1]);

        // Changes that come at once all hold.
        std::thread::scope(|scope| {
            for (server, tag) in [(&first, "a"), (&second, "b"), (&first, "c"), (&second, "d")] {
                let body = json!({"target": "app", "tags": [tag]});
                scope.spawn(move || server.call("POST", "/templates/tags", body).expect(201));
            }
        });
        first.crash();
        let empty = cluster.start(0, "empty", &[]);
        assert_eq!(empty.call("GET", "/v2/templates", Value::Null).expect(200)[0]["names"], json!(["app"]));
        assert_eq!(
            empty.call("GET", "/templates/app/tags", Value::Null).expect(200).as_array().unwrap().len(),
            5
        );
        assert_eq!(read(&empty, "app:d", "/file"), "two");
        empty.call("DELETE", "/templates/app", Value::Null).expect(204);
        second.call("POST", "/v2/sandboxes", json!({"templateID": "app"})).expect(404);
        assert_eq!(cluster.tags(""), 0);
    })
}

#[test]
fn a_build_fails_with_its_replica() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        cluster.give_image("other");
        let servers = cluster.start_both(&[]);
        let build = request(&servers[0], "slow");
        let recipe = json!({"fromImage": "test", "steps": [step("RUN", &["sleep 1000"])]});
        servers[1].call("POST", &format!("/v2{build}"), recipe).expect(202);
        servers.iter().for_each(|server| assert_eq!(status(server, &build)["status"], "building"));
        servers.into_iter().for_each(Server::crash);
        let servers = [cluster.start(0, "empty", &[]), cluster.start(1, "bare", &[])];
        assert_eq!(status(&servers[0], &build)["reason"]["message"], "the server stopped during the build");
    })
}

#[test]
fn a_pause_answers_only_once_the_registry_has_it() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        let [server, other] = cluster.start_both(&[]);
        let sandbox = working(&server, json!({}));
        let refuse = |method: &'static str, part: &'static str| {
            cluster.registry.intercept(move |request, reply| {
                if request.method == method && request.path.contains(part) {
                    mock::Reply::new(403, "")
                } else {
                    reply
                }
            })
        };
        refuse("POST", "/blobs/");
        server.post(&sandbox, "/pause", Value::Null).assert_error(503, "the registry");
        assert_intact(&server, &sandbox);

        // The registry may have it all the same, so it must not run on.
        refuse("PUT", "/manifests/");
        server.post(&sandbox, "/pause", Value::Null).assert_error(503, "the registry");
        assert_eq!(server.detail(&sandbox)["state"], "paused");
        refuse("DELETE", "/nothing/");
        server.post(&sandbox, "/connect", json!({})).expect(201);
        assert_intact(&server, &sandbox);
        assert_eq!(cluster.tags("sandbox"), 0);

        refuse("DELETE", "/manifests/");
        other.crash();
        run(&mut cluster.command(1, "third", "peer-key"))
            .assert_refused(125, "must allow manifests to be deleted");
    })
}

#[test]
fn no_client_can_pose_as_a_replica() {
    replica_test(|scene| {
        let cluster = Cluster::new(scene, []);
        run(&mut cluster.command(0, "home", "key")).assert_refused(125, "could pose as a replica");
        let server = cluster.start(0, "home", &[]);
        let sandbox = working(&server, json!({}));
        // It has all that a client has.
        scene.host_shell("umask 077; echo a-guess-at-the-peer-key >guess").output();
        let stranger = cluster.serve(&mut cluster.command(1, "other", "guess"));
        stranger.health(&sandbox).assert_error(503, "another peer key");

        let mut plain = std::net::TcpStream::connect(PEERS[0]).unwrap();
        // In one piece: the server may close the connection after the first.
        let request = format!("GET /v2/sandboxes HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {KEY}\r\n\r\n");
        plain.write_all(request.as_bytes()).unwrap();
        let mut reply = Vec::new();
        let _ = plain.read_to_end(&mut reply);
        assert!(!reply.starts_with(b"HTTP"));
        let call = json!({"from": PEERS[1], "call": "list_held"});
        server.call("POST", "/", call).expect(501);
    })
}
