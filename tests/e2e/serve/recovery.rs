//! What a server finds after a crash or a reboot.

use super::lifetime::{CHECK, WORK};
use super::*;

seccomp_test!(sandboxes_and_deadlines_outlive_the_server, |scene| {
    let server = Server::start(scene, &[]);
    let [running, paused, timed] = [(); 3].map(|()| server.create(json!({"metadata": {"a": "b"}})));
    let pausing = server.create(json!({"autoPause": true}));
    for sandbox in [&running, &paused, &pausing] {
        sandbox.shell(scene, WORK);
    }
    server.post(&paused, "/pause", Value::Null).expect(204);
    let before = [&running, &paused].map(|sandbox| server.detail(sandbox));
    for sandbox in [&timed, &pausing] {
        server.post(sandbox, "/timeout", json!({"timeout": 1})).expect(204);
    }
    let key = server.key.clone();
    server.crash();
    eventually(|| scene.run(&["list", "--quiet"]).output() == running.id);

    // What runs is kept, even above the new ceiling.
    let server = Server::start_again(scene, &["--max-sandboxes", "1"]);
    assert_eq!(server.key, key);
    for (sandbox, mut before) in [&running, &paused].into_iter().zip(before) {
        before["domain"] = server.detail(sandbox)["domain"].clone();
        assert_eq!(server.detail(sandbox), before);
    }
    server.health(&running).expect(204);
    assert_eq!(running.shell(scene, CHECK), "sleep");
    server.call("GET", &timed.path(""), Value::Null).expect(404);
    server.post(&paused, "/connect", json!({})).assert_error(429, "--max-sandboxes");

    // A reboot ends every process, and empties the directory of their state.
    server.crash();
    scene.run(&["delete", "--force", &running.id]).output();
    std::fs::remove_dir_all(scene.path("../state")).unwrap();
    let server = Server::start_again(scene, &[]);
    server.call("GET", &running.path(""), Value::Null).expect(404);
    for sandbox in [&paused, &pausing] {
        server.post(sandbox, "/connect", json!({})).expect(201);
        assert_eq!(sandbox.shell(scene, CHECK), "sleep");
    }
});

seccomp_test!(a_record_that_cannot_be_read_stops_nothing, |scene| {
    Server::start(scene, &[]).crash();
    let records =
        [("later.json", r#"{"version": 99}"#), ("cut.json", "{"), ("empty.json", ""), (".tmpAbc", "{")];
    for (name, text) in records {
        scene.write(stored(scene, "sandboxes").join(name).to_str().unwrap(), text);
    }
    let server = Server::start_again(scene, &[]);
    assert_eq!(server.call("GET", "/v2/sandboxes", Value::Null).expect(200), json!([]));
    assert_eq!(
        records.map(|(name, _)| stored(scene, "sandboxes").join(name).exists()),
        [true, true, false, false]
    );
    assert!(scene.read("../serve.log").contains("it has version 99"));
    scene.run(&["serve", "--listen", "127.0.0.1:0"]).assert_refused(125, "another server uses");
});

seccomp_test!(a_crash_in_the_middle_of_a_pause_or_a_resume_loses_nothing, |scene| {
    let server = Server::start(scene, &[]);
    let [pausing, resuming] = [(); 2].map(|()| server.create(json!({})));
    for sandbox in [&pausing, &resuming] {
        sandbox.shell(scene, WORK);
    }
    server.post(&resuming, "/pause", Value::Null).expect(204);
    server.crash();
    // Each now has both a supervisor and a snapshot.
    let name = |sandbox: &Sandbox| format!("serve-paused-{}", sandbox.id);
    scene.run(&["snapshot", "save", &pausing.id, &name(&pausing)]).output();
    scene.run(&["do", "--detach", "--from", &name(&resuming), "--name", &resuming.id]).output();

    let server = Server::start_again(scene, &[]);
    assert_eq!([&pausing, &resuming].map(|it| server.detail(it)["state"].clone()), ["running", "paused"]);
    server.post(&resuming, "/connect", json!({})).expect(201);
    assert_eq!([&pausing, &resuming].map(|it| it.shell(scene, CHECK)), ["sleep"; 2]);
    assert!(!scene.run(&["snapshot", "list"]).output().contains("serve"));
});

seccomp_test!(a_pause_that_fails_leaves_the_sandbox_running, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    sandbox.shell(scene, WORK);
    scene.make_directory("../home/.local/share/cloison/snapshots");
    scene.write("../home/.local/share/cloison/snapshots/tmp", "a file in place of the store's directory");
    server.post(&sandbox, "/pause", Value::Null).assert_error(500, "cannot pause the sandbox");
    server.health(&sandbox).expect(204);
    assert_eq!(sandbox.shell(scene, CHECK), "sleep");
});

seccomp_test!(a_paused_sandbox_ends_with_its_snapshot, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    server.post(&sandbox, "/pause", Value::Null).expect(204);
    scene.run(&["snapshot", "remove", &format!("serve-paused-{}", sandbox.id)]).output();
    server.post(&sandbox, "/connect", json!({})).expect(404);
});

seccomp_test!(a_pause_cuts_an_upload_that_is_open, |scene| {
    use std::io::Write;
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    let mut upload = std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head = format!(
        "POST /files?path=/tmp/file HTTP/1.1\r\nHost: localhost\r\nE2b-Sandbox-Id: {}\r\nX-Access-Token: {}\r\n\
        Content-Type: application/octet-stream\r\nContent-Length: 100\r\n\r\nstart",
        sandbox.id, sandbox.token
    );
    upload.write_all(head.as_bytes()).unwrap();
    eventually(|| sandbox.shell(scene, "cat /tmp/file 2>/dev/null || :") == "start");
    server.post(&sandbox, "/pause", Value::Null).expect(204);
    upload.write_all(&[0; 95]).unwrap();
    let mut status = [0; 12];
    upload.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 502");
});

seccomp_test!(a_save_that_fails_at_the_deadline_loses_nothing, |scene| {
    let server = Server::start(scene, &[]);
    let [resumed, saved, killed] = [(); 3].map(|()| server.create(json!({"autoPause": true})));
    scene.make_directory("../home/.local/share/cloison/snapshots");
    scene.write("../home/.local/share/cloison/snapshots/tmp", "a file in place of the store's directory");
    for sandbox in [&resumed, &saved, &killed] {
        sandbox.shell(scene, WORK);
        server.post(sandbox, "/timeout", json!({"timeout": 0})).expect(204);
        assert_eq!(server.detail(sandbox)["state"], "paused");
        server.health(sandbox).expect(502);
    }
    // Another attempt at the save may be under way.
    eventually(|| server.post(&resumed, "/connect", json!({})).status == 201);
    assert_eq!(resumed.shell(scene, CHECK), "sleep");
    server.call("DELETE", &killed.path(""), Value::Null).expect(204);

    // The next server has the supervisor try again at once.
    server.crash();
    std::fs::remove_file(scene.path("../home/.local/share/cloison/snapshots/tmp")).unwrap();
    let server = Server::start_again(scene, &[]);
    eventually(|| scene.run(&["list", "--quiet"]).output() == resumed.id);
    server.post(&saved, "/connect", json!({})).expect(201);
    assert_eq!(saved.shell(scene, CHECK), "sleep");
});
