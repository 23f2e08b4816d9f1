//! envd's service `process.Process`.

use super::envd::{Envd, Stream, bash, envelope};
use super::*;
use std::io::{BufRead, BufReader, Write};

const CONNECT: &str = "process.Process/Connect";
const START: &str = "process.Process/Start";

fn with_stdin(script: &str) -> Value {
    json!({"process": bash(script)["process"], "stdin": true})
}

fn list(envd: &Envd) -> Value {
    envd.call("process.Process/List", json!({})).expect(200)["processes"].clone()
}

seccomp_test!(a_command_runs_as_its_user_and_tells_how_it_ended, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({"envVars": {"A": "sandbox", "B": "sandbox"}}));
    let envd = server.envd(&sandbox);
    let mut request = bash("echo $(id -un) $USER $HOME $PWD $A $B >/dev/stdout; cat; exit 3");
    request["process"]["envs"] = json!({"B": "command"});
    let (output, end) = envd.start(request).1.finish();
    assert_eq!(output, "user user /home/user /home/user sandbox command\n");
    assert_eq!(
        end,
        json!({"exitCode": 3, "exited": true, "status": "exit status 3", "error": "exit status 3"})
    );
    assert_eq!(Envd { user: "root", ..envd }.shell("echo $(id -u) $PWD >&2"), "!0 /root");
    assert_eq!(envd.shell("(while kill -0 $$ 2>&-; do :; done; echo late) & exit"), "late");
    assert_eq!(envd.shell("printf %3000000d 1").len(), 3_000_000);
    assert_eq!(envd.start(bash("kill $$")).1.finish().1["exitCode"], -1);

    let refused = |process| envd.stream(START, json!({"process": process}));
    refused(json!({"cmd": "missing"})).assert_error("invalid_argument", "not found");
    refused(json!({"cmd": "id", "cwd": "missing"})).assert_error("invalid_argument", "/home/user/missing");
    refused(json!({"cmd": "id", "envs": {"A=B": ""}})).assert_error("invalid_argument", "variable");
    refused(json!({"cmd": "id", "args": ["\0"]})).assert_error("invalid_argument", "NUL");
    Envd { user: "nobody", ..envd }.stream(START, bash("id")).assert_error("unauthenticated", "nobody");
    Stream::of(envd.stream_request(START), b"\0\xff\0\0\0".into())
        .assert_error("resource_exhausted", "8 MiB");
    Stream::of(envd.stream_request(START), b"\0\0\0\0\x09{}".into())
        .assert_error("invalid_argument", "cut short");
    envd.call("process.Process/Other", json!({})).assert_error(501, "does not serve");
    assert_eq!(list(&envd), json!([]));

    let root = Envd { user: "root", ..envd };
    root.call("filesystem.Filesystem/Remove", json!({"path": "/bin/bash"})).expect(200);
    assert_eq!(envd.shell("echo $0"), "/bin/sh");
});

seccomp_test!(clients_share_a_command_and_can_end_it, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    let envd = server.envd(&sandbox);
    let (process, first) = envd.start(json!({"process": {"cmd": "cat"}, "tag": "mine"}));
    assert_eq!(
        list(&envd),
        json!([{"config": {"cmd": "cat", "args": [], "envs": {}}, "tag": "mine", "pid": process["pid"]}])
    );
    let mut second = envd.stream(CONNECT, json!({"process": {"tag": "mine"}}));
    assert_eq!(second.started(), process);
    envd.send_input(&process, "a").expect(200);
    let events = [
        json!({"start": {"process": process}}),
        json!({"keepalive": {}}),
        json!({"data": {"input": {"stdin": "Yg"}}}),
    ];
    let body = events.iter().flat_map(envelope).collect();
    assert_eq!(Stream::of(envd.stream_request("process.Process/StreamInput"), body).next(), json!({}));
    envd.call("process.Process/CloseStdin", json!({"process": process})).expect(200);
    assert_eq!([first.finish().0, second.finish().0], ["ab", "ab"]);
    envd.stream(CONNECT, json!({"process": process})).assert_error("not_found", "process");

    // The child keeps the pipes open.
    let (process, mut stream) = envd.start(bash("sleep 1000 & echo ready; wait"));
    stream.read_until("ready");
    envd.send_input(&process, "a").assert_error(400, "without stdin");
    let kill =
        || envd.call("process.Process/SendSignal", json!({"process": process, "signal": "SIGNAL_SIGKILL"}));
    kill().expect(200);
    assert_eq!(envd.shell(&format!("kill -0 {} 2>&- || echo gone", process["pid"])), "gone");
    assert_eq!(stream.finish().1["status"], "signal: killed");
    kill().assert_error(404, "process");

    let request = envd.stream_request(START).header("Connect-Timeout-Ms", "200");
    let mut stream = Stream::of(request, envelope(&bash("sleep 1000")));
    let error = std::iter::repeat_with(|| stream.next()).find(|message| message["event"].is_null());
    assert_eq!(error.unwrap()["error"]["code"], "deadline_exceeded");
    eventually(|| list(&envd) == json!([]));

    // ureq would hide how the connection ends.
    let mut socket = std::net::TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
    let (body, Sandbox { id, token, .. }) = (envelope(&bash("sleep 1000")), &sandbox);
    let head = format!(
        "POST /{START} HTTP/1.1\r\nHost: localhost\r\nE2b-Sandbox-Id: {id}\r\nE2b-Sandbox-Port: 49983\r\nX-Access-Token: {token}\r\n\
        Content-Type: application/connect+json\r\nKeepalive-Ping-Interval: 1\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    socket.write_all(&[head.as_bytes(), &body].concat()).unwrap();
    let mut lines = BufReader::new(socket).split(b'\r');
    assert!(lines.any(|line| line.unwrap().ends_with(br#"{"event":{"keepalive":{}}}"#)));
    server.call("DELETE", &sandbox.path(""), Value::Null).expect(204);
    assert_eq!(lines.find_map(Result::err).unwrap().kind(), std::io::ErrorKind::ConnectionReset);
});

seccomp_test!(commands_and_terminals_outlast_the_server_a_pause_and_a_fork, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    let envd = server.envd(&sandbox);
    let (piped, mut stream) = envd.start(with_stdin("while read -r word; do all=$all$word; echo $all; done"));
    envd.send_input(&piped, "a\n").expect(200);
    stream.read_until("a\n");
    let shell = json!({"cmd": "bash", "args": ["-i"]});
    let (terminal, mut stream) =
        envd.start(json!({"process": shell, "pty": {"size": {"rows": 24, "cols": 80}}}));
    envd.send_input(&terminal, "kept=$COLUMNS; echo is$kept\n").expect(200);
    stream.read_until("is80");
    envd.call("process.Process/CloseStdin", json!({"process": terminal})).assert_error(400, "Ctrl+D");
    let listed = list(&envd);

    server.crash();
    let server = Server::start_again(scene, &[]);
    server.post(&sandbox, "/pause", json!({})).expect(204);
    server.post(&sandbox, "/connect", json!({"timeout": 300})).expect(201);
    let forked = server.post(&sandbox, "/fork", json!({"timeout": 300})).expect(201);
    for (sandbox, word) in [(Sandbox::of(forked[0]["sandbox"].clone()), "b"), (sandbox, "c")] {
        let envd = server.envd(&sandbox);
        assert_eq!(list(&envd), listed);
        let [mut pipes, mut pty] = [&piped, &terminal].map(|it| envd.stream(CONNECT, json!({"process": it})));
        assert_eq!((pipes.started(), pty.started()), (piped.clone(), terminal.clone()));
        envd.send_input(&piped, &format!("{word}\n")).expect(200);
        envd.call("process.Process/CloseStdin", json!({"process": piped})).expect(200);
        assert_eq!(pipes.finish().0, format!("a{word}\n"));
        let size = json!({"size": {"rows": 24, "cols": 100}});
        envd.call("process.Process/Update", json!({"process": terminal, "pty": size})).expect(200);
        envd.send_input(&terminal, "id\necho $kept-$COLUMNS; exit 7\n").expect(200);
        let (output, end) = pty.finish();
        assert!(output.contains("80-100") && end["exitCode"] == 7, "{output} {end}");
    }
});
