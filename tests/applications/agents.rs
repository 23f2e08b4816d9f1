//! Coding agents' own sandboxes, inside cloison's. Only their sandbox commands run: no model and no account.
//!
//! `agents.py` prints what a confined command can still do. Each list here is what it prints on Linux.

use crate::harness::*;

/// Where `.ci/applications` installs the agents, and a Node.js that is new enough for them.
const AGENTS: &str = "/var/tmp/cloison-agents";

const CODEX_CONFIG: &str = r#"
[features]
network_proxy = true

[permissions.task]
extends = ":workspace"
filesystem.":workspace_roots" = { secret = "deny", kept = "read" }
network = { enabled = true, domains = { "127.0.0.1" = "allow" } }
"#;

const SRT_SETTINGS: &str = r#"{
    "filesystem": {"denyRead": ["secret"], "allowWrite": ["."], "denyWrite": ["kept"]},
    "network": {"allowedDomains": ["127.0.0.1:8001"], "deniedDomains": []}
}"#;

/// Runs a script in a new directory of the workspace. Its home is not in /tmp, which Codex lets a command write.
fn run_in(scene: &Scene, directory: &str, script: &str) -> String {
    scene.make_directory(directory);
    scene.write("agents.py", include_str!("agents.py"));
    let script = format!(
        "export HOME=/var/tmp/home PATH=/agents/node/bin:/usr/bin:/agents/node_modules/.bin
        mkdir -p ~/.codex; cd {directory}; {script}"
    );
    let agents = format!("{AGENTS}:/agents");
    scene.run(&["do", "--user", "1000", "--ro", &agents, "sh", "-ec", &script]).output()
}

test!(without_a_sandbox_a_command_can_do_everything, |scene| {
    assert_eq!(
        run_in(scene, "bare", "python3 ../agents.py env"),
        "read read-secret write write-kept write-hook write-outside see-processes tcp unix"
    );
});

test!(codex_confines_a_command, |scene| {
    scene.write("config.toml", CODEX_CONFIG);
    for (profile, possible) in [
        (":read-only", "read read-secret"),
        (":workspace", "read read-secret write write-kept"),
        ("task", "read write proxy-allowed"),
    ] {
        let script =
            format!("cp ../config.toml ~/.codex; python3 ../agents.py codex sandbox -P {profile} --");
        assert_eq!(run_in(scene, profile.trim_start_matches(':'), &script), possible, "{profile}");
    }
});

test!(sandbox_runtime_confines_a_command, |scene| {
    scene.write("settings.json", SRT_SETTINGS);
    let script = "python3 ../agents.py srt --settings ../settings.json --";
    assert_eq!(run_in(scene, "task", script), "read write proxy-allowed");
});

test!(sandbox_runtime_reports_what_it_denied, |scene| {
    scene.write(
        "watch.mjs",
        format!(
            "import {{ SandboxManager }} from '/agents/node_modules/@anthropic-ai/sandbox-runtime/dist/index.js'
            import {{ exec }} from 'node:child_process'
            await SandboxManager.initialize({SRT_SETTINGS}, undefined, true)
            const store = SandboxManager.getSandboxViolationStore()
            const denial = new Promise(resolve => store.subscribe(all => all.length && resolve(all[0].line)))
            const command = await SandboxManager.wrapWithSandbox('echo more >>kept')
            await new Promise(resolve => exec(command, resolve))
            console.log((await denial).replace(process.cwd(), '.'))
            await SandboxManager.reset()"
        ),
    );
    assert_eq!(run_in(scene, "task", "touch kept; node ../watch.mjs"), "deny openat ./kept");
});
