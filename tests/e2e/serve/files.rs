//! envd's service `filesystem.Filesystem`, and `/files`.

use super::envd::Envd;
use super::*;
use crate::images::layout::gzip;
use base64::Engine;

const MULTIPART: &str = "multipart/form-data; boundary=B";

fn call(envd: &Envd, method: &str, message: Value) -> Reply {
    envd.call(&format!("filesystem.Filesystem/{method}"), message)
}

fn upload(envd: &Envd, path: &str) -> Builder {
    let request = envd.request("POST", &format!("/files?username=user&path={path}"));
    request.header("Content-Type", "application/octet-stream")
}

fn download(envd: &Envd, path: &str) -> Reply {
    send(envd.request("GET", &format!("/files?username=user&path={path}")), "")
}

fn fields(list: &Value, keys: &[&str]) -> Vec<String> {
    let line =
        |item: &Value| Vec::from_iter(keys.iter().filter_map(|key| item.pointer(key)?.as_str())).join(" ");
    list.as_array().unwrap().iter().map(line).collect()
}

seccomp_test!(files_go_in_and_come_out_whole, |scene| {
    let server = Server::start(scene, &["--disk", "16M"]);
    let sandbox = server.create(json!({}));
    let envd = server.envd(&sandbox);
    let data = Vec::from_iter((0..1_000_000u32).flat_map(u32::to_le_bytes));
    let written =
        send(upload(&envd, "~/a/b/../data").header("X-Metadata-Kind", "numbers"), &data).expect(200);
    assert_eq!(
        written,
        json!([{"name": "data", "type": "file", "path": "/home/user/a/data", "metadata": {"kind": "numbers"}}])
    );
    assert!(download(&envd, "a/data").body == data);
    let stat = || call(&envd, "Stat", json!({"path": "a/data"})).expect(200)["entry"].clone();
    assert_eq!(
        fields(&json!([stat()]), &["/size", "/owner", "/permissions", "/metadata/kind"]),
        ["4000000 user -rw-r--r-- numbers"]
    );
    let zeros = gzip(&[0; 3_000_000]);
    send(upload(&envd, "a/data").header("Content-Encoding", "gzip"), &zeros).expect(200);
    assert_eq!(fields(&json!([stat()]), &["/size", "/metadata/kind"]), ["3000000"]);
    send(upload(&envd, "a/data").header("Content-Encoding", "gzip"), &zeros[..zeros.len() - 9])
        .assert_error(400, "body");

    let part = |name, text| {
        format!("--B\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n{text}\r\n")
    };
    let multipart =
        |body: String| send(envd.request("POST", "/files").header("Content-Type", MULTIPART), body);
    let written = multipart(part("/etc/new/one", "1") + &part(r"/tmp/em\\pty", "") + "--B--\r\n").expect(200);
    assert_eq!(fields(&written, &["/path"]), ["/etc/new/one", r"/tmp/em\pty"]);
    assert_eq!(envd.shell("cat /etc/new/one /tmp/em?pty"), "1");
    multipart(part("/tmp/cut", "1")).assert_error(400, "multipart");

    download(&envd, "missing").assert_error(404, "/home/user/missing");
    download(&envd, "/dev/zero").assert_error(400, "not a regular file");
    download(&envd, "a").assert_error(400, "not a regular file");
    assert!(download(&envd, "/proc/version").text().contains("cloison"));
    send(upload(&envd, "a"), "").assert_error(400, "directory");
    send(upload(&envd, "a/data/x"), "").assert_error(400, "not a directory");
    send(upload(&envd, "x").header("X-Metadata-Long", "x".repeat(5000)), "").assert_error(400, "metadata");
    send(upload(&envd, "full"), data.repeat(8)).assert_error(507, "space");

    let signed = |subject: &str, query: &str| {
        let digest =
            ring::digest::digest(&ring::digest::SHA256, subject.replace("TOKEN", &sandbox.token).as_bytes());
        let signature = base64::engine::general_purpose::STANDARD_NO_PAD.encode(digest).replace('+', "%2B");
        send(server.request("GET", &format!("/files?{query}&signature=v1_{signature}")), "")
    };
    assert_eq!(signed("/etc/new/one:read::TOKEN", "path=/etc/new/one").text(), "1");
    signed("/etc/new/one:read::TOKEN", "path=/etc/passwd").assert_error(401, "signature");
    signed("/etc/new/one:write::TOKEN", "path=/etc/new/one").assert_error(401, "signature");
    signed("/etc/new/one:read::TOKEN:1", "path=/etc/new/one&signature_expiration=1")
        .assert_error(401, "expired");
});

seccomp_test!(trees_are_listed_moved_watched_and_removed, |scene| {
    let links = Layer::new().symlink("home/user/top/link", "/etc").symlink("home/user/top/lost", "nowhere");
    store_image(scene, [links.with(Entry::directory("home/user").owner(1000, 1000))]);
    let server = Server::start_again(scene, &[]);
    let sandbox = server.create(json!({}));
    let envd = server.envd(&sandbox);
    let path = |path: &str| json!({"path": path});
    let request = json!({"path": "top", "recursive": true, "includeEntry": true});
    let watcher = call(&envd, "CreateWatcher", request.clone()).expect(200);
    let events = || {
        fields(
            &call(&envd, "GetWatcherEvents", watcher.clone()).expect(200)["events"],
            &["/type", "/name", "/entry/owner"],
        )
    };
    let mut stream = envd.stream("filesystem.Filesystem/WatchDir", request);
    assert_eq!(stream.next(), json!({"start": {}}));

    assert_eq!(call(&envd, "MakeDir", path("top/a")).expect(200)["entry"]["permissions"], "drwxr-xr-x");
    assert_eq!(call(&envd, "MakeDir", path("top/a")).expect(409)["code"], "already_exists");
    assert_eq!(events(), ["EVENT_TYPE_CREATE a user"]);
    assert_eq!(stream.next()["filesystem"]["entry"]["path"], "/home/user/top/a");
    call(&envd, "Move", json!({"source": "top/a", "destination": "top/b"})).expect(200);
    assert_eq!(events(), ["EVENT_TYPE_RENAME a", "EVENT_TYPE_CREATE b user"]);
    envd.shell("echo >top/b/file");
    assert_eq!(events(), ["EVENT_TYPE_CREATE b/file user", "EVENT_TYPE_WRITE b/file user"]);

    let list =
        |depth| call(&envd, "ListDir", json!({"path": "top", "depth": depth})).expect(200)["entries"].clone();
    assert_eq!(fields(&list(1), &["/name"]), ["b", "link", "lost"]);
    assert_eq!(
        fields(&list(9), &["/name", "/type", "/symlinkTarget"]),
        [
            "b FILE_TYPE_DIRECTORY",
            "file FILE_TYPE_FILE",
            "link FILE_TYPE_DIRECTORY /etc",
            "lost FILE_TYPE_FILE nowhere"
        ]
    );
    for method in ["ListDir", "CreateWatcher"] {
        assert_eq!(call(&envd, method, path("top/b/file")).expect(400)["code"], "invalid_argument");
        assert_eq!(call(&envd, method, path("missing")).expect(404)["code"], "not_found");
    }
    call(&envd, "Remove", json!({})).assert_error(400, "empty");
    for _ in 0..2 {
        call(&envd, "Remove", path("top")).expect(200);
    }
    assert!(events().contains(&"EVENT_TYPE_REMOVE b/file".into()));
    assert_eq!(envd.shell("echo * /etc/passw*"), "* /etc/passwd");
    call(&envd, "RemoveWatcher", watcher.clone()).expect(200);
    call(&envd, "GetWatcherEvents", watcher.clone()).assert_error(404, "watcher");
});
