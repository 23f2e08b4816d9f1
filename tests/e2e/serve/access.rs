//! Who may ask, and for how much.

use super::*;
use std::os::unix::fs::PermissionsExt;

seccomp_test!(a_request_needs_its_credential_and_no_web_page_can_make_one, |scene| {
    let server = Server::start(scene, &[]);
    assert_eq!(stored(scene, "key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (open, private) =
        (server.create(json!({})), server.create(json!({"network": {"allowPublicTraffic": false}})));
    let get = |path: &str, headers: &[(&str, &str)]| {
        send(
            headers.iter().fold(server.request("GET", path), |it, (name, value)| it.header(*name, *value)),
            "",
        )
    };
    let key = ("X-API-Key", &*server.key);
    get("/health", &[]).expect(204);
    for path in ["/v2/sandboxes", "/metrics", &open.path(""), "/volumes"] {
        get(path, &[]).expect(401);
        get(path, &[("X-API-Key", &open.token)]).expect(401);
    }
    assert_eq!(get("/metrics", &[("Authorization", &format!("Bearer {}", server.key))]).status, 200);
    get("/volumes", &[key]).assert_error(501, "does not serve GET /volumes");

    let borrowed = Sandbox { token: private.token.clone(), ..open.clone() };
    for (port, path) in [(49983, "/files?path=/etc/passwd"), (49999, "/execute")] {
        send(server.request_in(&borrowed, port, "GET", path), "").assert_error(401, "access token");
    }
    let (own, other) = (format!("80-{}.localhost", private.id), format!("80-{}.localhost", open.id));
    let traffic = ("E2B-Traffic-Access-Token", private.created["trafficAccessToken"].as_str().unwrap());
    get("/", &[("Host", &own)]).assert_error(403, "traffic access token");
    get("/", &[("Host", &own), ("E2b-Sandbox-Id", &open.id)]).assert_error(403, "traffic access token");
    get("/", &[("Host", &own), traffic, ("Origin", &format!("http://{own}"))])
        .assert_error(502, "port is not open");

    get("/v2/sandboxes", &[key, ("Host", "rebound.test")]).assert_error(403, "--url");
    for page in
        [("Origin", &*format!("http://{other}")), ("Origin", "null"), ("Sec-Fetch-Site", "cross-site")]
    {
        get("/v2/sandboxes", &[key, page]).assert_error(403, "a web page");
        get("/", &[("Host", &own), traffic, page]).assert_error(403, "a web page");
    }
    let shared = scene.run(&["do", "--ro", "../home", "cat", stored(scene, "key").to_str().unwrap()]);
    assert!(shared.stdout.is_empty() && shared.stderr.contains("No such file"), "{shared:?}");
});

seccomp_test!(no_request_raises_the_ceiling, |scene| {
    scene.write("ceiling.toml", "version = 1\ntimeout = \"1h\"\npids = 20\n");
    let flags = "--policy ceiling.toml --retention 1h --max-sandboxes 1 --max-paused 1 --allow-image test";
    let server = Server::start(scene, &Vec::from_iter(flags.split(' ')));
    for (body, status, cause) in [
        (json!({"timeout": 3601}), 403, "--timeout"),
        (json!({"pausedRetentionSeconds": 3601}), 403, "--retention"),
        (json!({"memoryMB": u64::MAX}), 403, "--memory"),
        (json!({"templateID": "localhost:1/other"}), 403, "--allow-image"),
        (json!({"templateID": "oci:../image"}), 400, "a file of the host's"),
        (json!({"network": {"allowOut": ["192.0.2.1"]}}), 403, "--allow-host"),
        (json!({"network": {"rules": {"a.test": []}}}), 403, "--allow-host"),
        (json!({"network": {"denyOut": ["a.test"]}}), 400, "only an address"),
        (json!({"network": {"allowOut": ["a.test"]}}), 400, "needs 0.0.0.0/0"),
        (json!({"network": {"egressProxy": {"address": "a.test:1"}}}), 400, "does not serve egressProxy"),
        (json!({"volumeMounts": [{"name": "a", "path": "/a"}]}), 400, "does not serve volumeMounts"),
        (json!({"timeout": -1}), 400, "invalid body"),
        (json!({"cpuCount": 0}), 400, "cpuCount"),
        (json!({"envVars": {"A=B": ""}}), 400, "envVars"),
        (json!({"metadata": {"a": "b".repeat(1 << 16)}}), 400, "metadata"),
        (json!({"metadata": {"a": "b".repeat(1 << 20)}}), 413, "limit"),
    ] {
        server.call("POST", "/v2/sandboxes", body).assert_error(status, cause);
    }
    let create = |key: &str| {
        let request = server.request("POST", "/v2/sandboxes").header("X-API-Key", &server.key);
        send(request.header("Idempotency-Key", key), r#"{"iam": null, "volumeMounts": [], "secure": true}"#)
    };
    let sandbox = Sandbox::of(create("first").expect(201));
    assert_eq!(create("first").expect(201), sandbox.created);
    create("second").assert_error(429, "--max-sandboxes");
    assert_eq!(sandbox.shell(scene, "cat /sys/fs/cgroup/pids.max"), "20");

    server.post(&sandbox, "/timeout", json!({"timeout": 3601})).assert_error(403, "--timeout");
    server.post(&sandbox, "/connect", json!({"timeout": 100_000})).expect(200);
    let detail = server.detail(&sandbox);
    let [start, end] =
        ["startedAt", "endAt"].map(|key| humantime::parse_rfc3339(detail[key].as_str().unwrap()).unwrap());
    assert_eq!(end.duration_since(start).unwrap().as_secs() / 60, 60);
    server.post(&sandbox, "/pause", Value::Null).expect(204);
    create("second").assert_error(429, "--max-paused");
});

seccomp_test!(a_limit_that_is_asked_for_is_enforced_or_refused, |scene| {
    let server = Server::start(scene, &[]);
    let reply = server.call("POST", "/v2/sandboxes", json!({"memoryMB": 256}));
    if reply.status == 400 {
        return reply.assert_error(400, "no cgroup");
    }
    let sandbox = Sandbox::of(reply.expect(201));
    assert_eq!(sandbox.shell(scene, "cat /sys/fs/cgroup/memory.max"), (256 << 20).to_string());
    server.post(&sandbox, "/pause", Value::Null).expect(204);
    server.post(&sandbox, "/connect", json!({"memoryMB": 512})).expect(201);
    assert_eq!(sandbox.shell(scene, "cat /sys/fs/cgroup/memory.max"), (512 << 20).to_string());
    assert_eq!(server.detail(&sandbox)["memoryMB"], 512);
});

seccomp_test!(an_unsafe_setting_stops_the_start, |scene| {
    scene.write("shares.toml", "version = 1\nro = [\"/usr\"]\n");
    for (flags, cause) in [
        (&["--listen", "0.0.0.0:0"][..], "--insecure"),
        (&["--policy", "shares.toml"], "cannot have ro"),
        (&["--secret", "ABSENT@a.test"], "no such variable"),
        (&["--tls-cert", "shares.toml", "--tls-key", "shares.toml"], "--tls-key"),
    ] {
        scene.run(&[&["serve"], flags].concat()).assert_refused(125, cause);
    }
    std::fs::set_permissions(stored(scene, "key"), PermissionsExt::from_mode(0o644)).unwrap();
    scene.run(&["serve"]).assert_refused(125, "chmod 600");
});

seccomp_test!(it_serves_https, ignore = "needs curl and openssl", |scene| {
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem \
        -addext subjectAltName=DNS:box.test -out cert.pem 2>/dev/null";
    scene.host_shell(make).output();
    let flags =
        "serve --listen 0.0.0.0:8443 --url https://box.test:8443 --tls-cert cert.pem --tls-key key.pem";
    let Server { url, key, process: _process } =
        Server::of(scene, &mut scene.cloison(&Vec::from_iter(flags.split(' '))));
    let curl = format!(
        "curl -sS --cacert cert.pem --resolve box.test:8443:127.0.0.1 -H 'X-API-Key: {key}' {url}/v2/sandboxes"
    );
    assert_eq!(scene.host_shell(&curl).output(), "[]");
});
