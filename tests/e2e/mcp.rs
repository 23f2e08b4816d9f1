//! `cloison mcp`, driven with plain JSON-RPC.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::io::Write;

struct Client {
    server: Running,
    last_id: u64,
    instructions: String,
}

impl Client {
    fn start(scene: &Scene, flags: &[&str]) -> Self {
        let server = Running::start(scene.cloison(&["mcp"]).args(flags));
        let mut client = Self { server, last_id: 0, instructions: String::new() };
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        client.instructions = client.ask("initialize", hello)["result"]["instructions"].to_string();
        client.write(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        client
    }

    fn write(&mut self, message: Value) {
        writeln!(self.server.child.stdin.as_mut().unwrap(), "{message}").unwrap();
    }

    fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.write(json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}));
        self.last_id
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        let mut replies =
            std::iter::repeat_with(|| serde_json::from_str::<Value>(&self.server.line()).unwrap());
        replies.find(|reply| reply["id"] == id).unwrap()
    }

    fn call(&mut self, name: &str, arguments: Value) -> Result<String, String> {
        let reply = self.ask("tools/call", json!({"name": name, "arguments": arguments}));
        let text = reply["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}")).into();
        if reply["result"]["isError"] == true { Err(text) } else { Ok(text) }
    }

    #[track_caller]
    fn assert_fails(&mut self, name: &str, arguments: Value, cause: &str) {
        let message = self.call(name, arguments).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }

    #[track_caller]
    fn run(&mut self, command: &str) -> String {
        let text = self.call("run", json!({"command": command})).unwrap();
        text.strip_suffix("[exit status 0]\n").unwrap().trim_end().into()
    }

    /// Follows the notes from one page to the next.
    fn read_all(&mut self, name: &str, mut arguments: Value) -> String {
        let page = self.call(name, arguments.clone()).unwrap();
        let Some((text, note)) = page.rsplit_once("\n[") else { return page };
        arguments["offset"] =
            note.rsplit(' ').next().unwrap().trim_end_matches("]\n").parse::<u64>().unwrap().into();
        text.to_owned() + &self.read_all(name, arguments)
    }
}

seccomp_test!(commands_and_files_stay_within_the_policy, |scene| {
    scene.write(".env", "hidden");
    scene.write("kept", "");
    scene.write("../private", "private");
    let mut client = Client::start(scene, &["--hide", ".env", "--protect", "kept"]);
    assert!(client.instructions.contains("no network"), "{}", client.instructions);
    let failed = client.call("run", json!({"command": "pwd; echo error >&2; cat; exit 3", "cwd": "/usr"}));
    assert_eq!(failed, Err("/usr\nerror\n[exit status 3]\n".into()));

    client.call("write_file", json!({"path": "a/b/c", "content": "one "})).unwrap();
    client.call("write_file", json!({"path": "a/b/c", "content": "two", "append": true})).unwrap();
    assert_eq!(scene.read("a/b/c"), "one two");
    assert_eq!(client.call("read_file", json!({"path": "a/b/c", "offset": 4})).unwrap(), "two");
    assert_eq!(client.call("list_files", json!({})).unwrap(), "a/\nkept\t0 bytes\n");
    assert_eq!(client.call("list_files", json!({"path": "a/b"})).unwrap(), "c\t7 bytes\n");
    scene.write("plot", b"\x89PNG");
    let image = client.ask("tools/call", json!({"name": "read_file", "arguments": {"path": "plot"}}));
    assert_eq!(
        image["result"]["content"][0],
        json!({"type": "image", "data": "iVBORw==", "mimeType": "image/png"})
    );

    client.assert_fails("read_file", json!({"path": ".env"}), "o such file");
    client.assert_fails("read_file", json!({"path": "../private"}), "o such file");
    client.assert_fails("write_file", json!({"path": "kept", "content": ""}), "kept: ");
    client.assert_fails("write_file", json!({"path": "~/x", "content": ""}), "~ is not expanded");
    client.assert_fails("run", json!({"command": "true", "network": "open"}), "unknown field");
    client.assert_fails("run", json!({"command": "true", "timeout": -1}), "the timeout must");
    for name in ["diff", "apply"] {
        assert_eq!(client.ask("tools/call", json!({"name": name}))["error"]["code"], -32602);
    }
    client.server.finish().output();
    assert_eq!(scene.run(&["list", "-q"]).output(), "");
    scene.run(&["mcp", "--detach"]).assert_refused(125, "--detach");
});

seccomp_test!(a_command_ends_at_its_timeout_or_when_it_is_cancelled, |scene| {
    let mut client = Client::start(scene, &[]);
    client.assert_fails("run", json!({"command": "sleep 1000", "timeout": 0.05}), "killed after the timeout");
    let command = "mkfifo /tmp/in; (read line </tmp/in; echo later $line) &";
    assert!(client.run(command).contains("read_output with id 1 and offset 0"));

    let command = "flock /tmp/lock sh -c 'touch started; sleep 1000'; true";
    let id =
        client.send("tools/call", json!({"name": "run", "arguments": {"command": command, "timeout": 1000}}));
    eventually(|| scene.path("started").exists());
    client.write(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}));
    client.run("flock /tmp/lock echo text >/tmp/in");
    eventually(|| client.call("read_output", json!({"id": 1})).unwrap() == "later text\n");
});

seccomp_test!(the_rest_of_a_long_output_can_be_read, |scene| {
    let text = String::from_iter((0..12_000).map(|number| format!("{number}€")));
    scene.write("long", &text);
    let mut client = Client::start(scene, &[]);
    let cut = client.run("cat long");
    assert!(
        cut.len() < 25_000 && cut.starts_with("0€1€") && cut.ends_with("11999€") && !cut.contains('\u{fffd}')
    );
    assert!(cut.contains("call read_output with id 1 and offset 819"), "{cut}");
    assert_eq!(client.read_all("read_output", json!({"id": 1})), text);
    assert_eq!(client.read_all("read_file", json!({"path": "long"})), text);

    assert!(client.run("head -c 9M /dev/zero; echo end").ends_with("end"));
    assert!(
        client
            .call("read_output", json!({"id": 2, "offset": 8 << 20}))
            .unwrap()
            .contains("1048580 more bytes")
    );
    client.assert_fails("read_output", json!({"id": 3}), "there is no output 3");
});

seccomp_test!(a_rollback_restores_processes_files_and_the_review, |scene| {
    scene.write("file", "old\n");
    let mut client = Client::start(scene, &["--review", "--name", "agent", "--timeout", "1h"]);
    assert_eq!(client.call("diff", json!({})).unwrap(), "There are no changes.");
    client.run("echo good >file; sleep 1000 >/dev/null 2>&1 & echo $! >/tmp/pid");
    assert_eq!(client.call("snapshot", json!({"name": "good"})).unwrap(), "Saved.");
    client.assert_fails("rollback", json!({"name": "other"}), r#"there are: ["good"]"#);
    for _ in 0..2 {
        client.run("echo bad >file; touch new; kill $(cat /tmp/pid); rm /tmp/pid");
        assert!(client.call("diff", json!({"stat": true})).unwrap().contains("2 files changed"));
        client.call("rollback", json!({"name": "good"})).unwrap();
    }
    assert_eq!(client.run("kill -0 $(cat /tmp/pid) && ls"), "file");
    let diff = client.call("diff", json!({})).unwrap();
    assert!(diff.contains("-old\n+good\n"), "{diff}");

    signal(client.server.child.id(), Signal::TERM);
    assert!(client.server.finish().stderr.contains("cloison apply agent"));
    assert_eq!(scene.run(&["snapshot", "list", "-q"]).output(), "");
    assert_eq!(scene.run(&["reviews"]).output().lines().count(), 2);
    assert_eq!(scene.read("file"), "old\n");
    scene.run(&["apply", "agent"]).output();
    assert_eq!(scene.read("file"), "good\n");
});

seccomp_test!(a_rollback_that_fails_keeps_the_review, |scene| {
    scene.make_directory("../data");
    scene.write("../data/open", "");
    let share = format!("{}/data:/shared", scene.outside.display());
    let mut client = Client::start(scene, &["--review", "--rw", &share]);
    client.run("exec 3</shared/open; sleep 1000 >/dev/null 2>&1 &");
    assert!(client.call("snapshot", json!({"name": "a"})).unwrap().contains("Writes to /shared"));
    client.run("echo work >file; rm /shared/open");
    client.assert_fails("rollback", json!({"name": "a"}), "the rollback failed");
    assert_eq!(client.run("cat file"), "work");
});

seccomp_test!(a_rollback_does_not_move_the_deadline, |scene| {
    let mut client = Client::start(scene, &["--timeout", "2s"]);
    // On a slow host the deadline comes first, and then there is nothing to go back to.
    let _ = client.call("snapshot", json!({"name": "a"}));
    eventually(|| client.call("rollback", json!({"name": "a"})).is_err());
    eventually(|| client.call("list_files", json!({})).is_err_and(|error| error.contains("has ended")));
});
