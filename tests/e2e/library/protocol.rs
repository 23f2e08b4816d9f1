//! The frames on the socket, as a client in another language would write them, and sandboxes of other releases.

use super::*;
use cloison::client::{receive_frame, send_frame};
use serde_json::{Value, json};
use std::io::Write;
use std::os::unix::net::UnixStream;

seccomp_library_test!(the_frames_are_as_documented, |launcher| {
    let sandbox =
        launcher.start(&Policy { name: Some("box".parse().unwrap()), ..Policy::default() }).unwrap();
    let connect = || {
        let socket = UnixStream::connect("../state/box/supervisor.sock").unwrap();
        let greeting = receive_frame::<Value>(&socket).unwrap()["greeting"].take();
        assert_eq!((&greeting["version"], &greeting["name"]), (&json!(1), &json!("box")));
        assert!(greeting["features"].as_array().unwrap().contains(&json!("exec")));
        socket
    };
    let socket = connect();
    let ask = |frame: Value| {
        send_frame(&socket, &frame).unwrap();
        receive_frame::<Value>(&socket).unwrap()
    };
    let exec =
        json!({"exec": {"process": {"args": ["sh", "-c", "exit 3"]}, "streams": ["null", "null", "null"]}});
    let started = ask(json!({"id": 1, "request": exec}));
    let pid = &started["result"]["pid"];
    assert_eq!(started, json!({"id": 1, "result": {"process": 1, "pid": pid}}));
    assert_eq!(
        ask(json!({"id": 2, "request": {"wait": {"process": 1}}})),
        json!({"id": 2, "result": {"pid": pid, "status": {"exited": 3}, "timed_out": false}})
    );
    assert_eq!(ask(json!({"id": 3, "request": "pause"})), json!({"id": 3}));
    // With no id, it gets no reply.
    send_frame(&socket, &json!({"request": "resume"})).unwrap();
    assert_eq!(
        ask(json!({"id": 4, "request": "resume"})),
        json!({"id": 4, "error": {"kind": "wrong_state", "message": "container not paused"}})
    );
    for (request, cause) in [
        (json!("snapshot"), "unknown variant `snapshot`"),
        (json!({"wait": {"process": 1, "hang": false}}), "unknown field `hang`"),
        (json!({"kill": {"signal": "TERM"}}), "invalid type"),
    ] {
        let error = ask(json!({"id": 5, "request": request}))["error"].take();
        assert!(
            error["kind"] == "invalid_request" && error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
    }
    for nonsense in [&b"\x03\0\0\0abc"[..], b"\xff\xff\xff\xff", b"\0\0\0\0"] {
        let socket = connect();
        (&socket).write_all(nonsense).unwrap();
        assert_error(receive_frame::<Value>(&socket), ErrorKind::NotRunning, "");
    }
    assert_eq!(shell(&sandbox, "echo fine"), "fine");
});

seccomp_library_test!(a_client_that_reads_late_loses_no_reply_and_holds_up_no_other, |launcher| {
    const REQUESTS: u64 = 5000;
    let sandbox =
        launcher.start(&Policy { name: Some("box".parse().unwrap()), ..Policy::default() }).unwrap();
    let socket = UnixStream::connect("../state/box/supervisor.sock").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..REQUESTS).for_each(|id| send_frame(&socket, &json!({"id": id, "request": "resume"})).unwrap())
        });
        // The supervisor takes one request from each connection in turn, so these fill its queue for the other.
        (0..REQUESTS / 2).for_each(|_| drop(sandbox.messages(0).unwrap()));
        receive_frame::<Value>(&socket).unwrap();
        (0..REQUESTS).for_each(|id| assert_eq!(receive_frame::<Value>(&socket).unwrap()["id"], id));
    });
});

// From outside, a supervisor of release 0.1.0 differs only in the name of its socket.
seccomp_test!(a_sandbox_of_an_earlier_release_is_listed_killed_and_deleted, |scene| {
    let script = r#"
        start() { cloison do --detach --name old -- "$@"; mv ../state/old/supervisor.sock ../state/old/control; }
        status() { cloison state old | grep -oP '"status": "\K\w+'; }
        trap 'cloison delete --force old' EXIT
        start sh -c 'trap "touch got" USR1; touch up; while :; do sleep 0.01; done'
        cloison list -q; status
        for verb in 'exec old true' 'ps old' 'pause old' 'kill --all old USR1' 'kill old STOP'; do cloison $verb 2>&1 || true; done
        until [ -e up ]; do sleep 0.01; done; cloison kill old USR1; until [ -e got ]; do sleep 0.01; done
        cloison kill old KILL; until [ $(status) = stopped ]; do sleep 0.01; done; cloison delete old
        start; cloison delete --force old; ls ../state"#;
    let another = "cloison: another release of cloison started this sandbox,";
    let refusal = format!(
        "{another} and it speaks an older protocol: only list, state, kill and delete can reach it\n"
    );
    let expected = format!(
        "old\nrunning\n{}{another} so only KILL can be sent to all of its processes\n{another} so signal 19 cannot reach it",
        refusal.repeat(3)
    );
    assert_eq!(scene.host_shell(script).output(), expected);
});
