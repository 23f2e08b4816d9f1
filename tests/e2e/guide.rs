//! The commands of docs/use/guide.md, as they stand there.

use crate::harness::*;
use serde_json::Value;

const GUIDE: &str = include_str!("../../docs/use/guide.md");
/// It uses no network.
const AGENT: &str =
    "#!/bin/sh\necho $ANTHROPIC_API_KEY | cut -c-14 >src/test.sh\ngit add src; git commit -qm Test";
const IDENTITY: &str = "git config --global user.name Me; git config --global user.email me@example.test\n";
const SERVER: &str = "#!/bin/sh\nread request; echo $request $(ls -A $2) $(touch $2/new || echo unchanged)";

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    GUIDE.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language))
}

seccomp_test!(the_guide_works, |scene| {
    scene.host_shell("mkdir -p ../tmp ../bin ~/.npm-global/bin ~/.local/bin").output();
    scene.write_program("../home/.npm-global/bin/claude", AGENT);
    scene.write_program("../home/.local/bin/mcp-server-git", SERVER);
    let (outside, platform) = (scene.outside.display(), scene.platform);
    let wrapper =
        format!("#!/bin/sh\nexec {outside}/cloison --platform {platform} --root {outside}/state \"$@\"");
    scene.write_program("../bin/cloison", wrapper);
    let host = |program: &str| {
        let mut command = scene.host(program);
        command.env("PATH", format!("{outside}/bin:/usr/bin:/bin")).env("TMPDIR", scene.outside.join("tmp"));
        command
    };

    let script =
        format!("{IDENTITY}trap 'cloison delete -f session' EXIT\n{}", blocks("sh").collect::<String>());
    let outcome = run(host("sh").arg("-ec").arg(script).env("ANTHROPIC_API_KEY", "the-real-key"));
    for denied in ["project/.env: --hide .env", "project/.git/hooks/pre-commit: "] {
        assert!(outcome.stderr.contains(denied), "{outcome:#?}");
    }
    let output = outcome.output();
    assert!(blocks("text").all(|sample| output.contains(sample)) && !output.contains("hunter2"), "{output}");
    let state = "cd project; git show HEAD:src/greet.sh; git status --short; git log -1 --format='%s %an'; git show HEAD:src/test.sh; ls .git/hooks/*-commit ../incident || :";
    assert_eq!(
        scene.host_shell(state).output(),
        "echo hello\n?? .env\nTest Me\ncloison-secret\n../incident:\naudit.jsonl\nchanges.patch\nchanges.txt\nmessages.log\nprocesses.json"
    );

    // As a client would start it.
    let server = &serde_json::from_str::<Value>(&scene.read("mcp.json")).unwrap()["mcpServers"]["git"];
    let mut client = host("sh");
    client
        .args(["-c", "echo request | \"$@\"", "client", server["command"].as_str().unwrap()])
        .current_dir("/");
    client.args(server["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap()));
    assert_eq!(run(&mut client).output(), "request .git src unchanged");
});
