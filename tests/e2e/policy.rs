//! The policy file, `cloison policy check`, and toolchains.

use crate::harness::*;

seccomp_test!(a_file_and_flags_make_one_policy, |scene| {
    scene
        .host_shell(
            "mkdir conf ../data ../home/notes; echo d >../data/d; echo n >../home/notes/n; echo s >.env",
        )
        .output();
    let clean = "version = 1\nro = [\"../../data:/data\", \"~/notes:/notes\"]\nenv = [\"A=file\", \"B=file\"]\nhide = [\".env\"]\n";
    let saved =
        format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n").replace("data:/data", "./data/:/data/"));
    for text in [clean, &saved] {
        scene.write("conf/p.toml", text);
        let script =
            "echo $A $B $(cat /data/d /notes/n) $(ls -A); echo >>conf/p.toml || mv conf other || echo kept";
        let outcome = scene.run(&["do", "--policy", "conf/p.toml", "-e", "B=flag", "sh", "-c", script]);
        assert!(outcome.stderr.contains("conf/p.toml: it is the sandbox's policy"), "{outcome:#?}");
        assert_eq!(outcome.output(), "file flag d n conf\nkept");
        assert_eq!(scene.read("conf/p.toml"), text);
    }
    scene.write("p.toml", "version = 1\nro = \"link\"");
    scene
        .host_shell("ln -s ../data link; cloison do --policy p.toml true")
        .assert_refused(125, "leads out of the workspace");
});

#[test]
fn a_policy_means_the_same_however_it_was_saved() {
    Scene::for_each_caller("seccomp", |scene| {
        let clean =
            "version = 1\nhide = [\n'.env',\n'keys/',\n]\nallow-host = 'example.com'\ntimeout = '1h'\n";
        let grants = |text: &str| {
            scene.write("p.toml", text);
            scene.run(&["policy", "check", "p.toml"]).output()
        };
        let expected = grants(clean);
        assert!(expected.contains("keys/") && expected.contains("example.com"), "{expected}");
        for ending in ["\r\n", "\n\n", " \t\r\n\r\n", " # été\u{a0}✅\n"] {
            let saved = clean.replace('\n', ending);
            for text in
                [&saved, saved.trim_end(), &format!("\u{feff}{saved}"), &format!("\u{feff}\r\n{saved}")]
            {
                assert_eq!(grants(text), expected, "{text:?}");
            }
        }
        let wide: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        scene.write("p.toml", wide);
        scene.run(&["policy", "check", "p.toml"]).assert_refused(125, "save the file as UTF-8");
    });
}

#[test]
fn a_mistake_is_named_with_its_line() {
    Scene::for_each_caller("seccomp", |scene| {
        for (text, complaint) in [
            (
                "version = 1\n\nallow_hosts = []",
                "p.toml:3: unknown key \"allow_hosts\"; did you mean \"allow-host\"?",
            ),
            (
                "version = 1\nwith = [\n\"go\",\n\"rusty\"]",
                "p.toml:4: with: invalid value \"rusty\": did you mean \"rust\"?",
            ),
            ("version = 1\nreview = \"yes\"", "p.toml:2: review: expected true or false"),
            ("version = 1\nmemory = 512", "p.toml:2: memory: invalid value \"512\": expected a size"),
            ("version = 1\n[network]\nmode = \"open\"", "p.toml:2: network: a policy has no sections"),
            ("version = 1\nhide = [\"a\"\n\nro = 1", "p.toml:4: "),
            ("future = 1\nversion = 2", "p.toml:2: version: 2 needs a newer cloison"),
            ("version\u{a0}= 1", "U+00A0"),
            ("hide = []", "version = 1"),
            ("", "version = 1"),
            ("\u{feff}```toml\nversion = 1\n```\n", "p.toml:1: this is a code fence"),
            ("version = 1\rhide = []\r", "carriage return"),
            ("version = 1\r\n\u{feff}hide = []", "U+FEFF"),
            ("version = 1\nhide = [“.env”]", "U+201C"),
            ("version = 1\r\nhide = [\r\n'a',\r\n'.env\u{200b}']", "p.toml:4: hide: invalid value"),
            ("version = 1\nprotect = \"\"\"\n.env\nkeys/\n\"\"\"", "it has a line break"),
        ] {
            scene.write("p.toml", text);
            scene.run(&["policy", "check", "p.toml"]).assert_refused(125, complaint);
            scene.run(&["do", "--policy", "p.toml", "true"]).assert_refused(125, complaint);
        }
    });
}

#[test]
fn a_check_fails_on_each_dangerous_grant() {
    Scene::for_each_caller("seccomp", |scene| {
        scene.host_shell("mkdir ~/.ssh; ln -s ~/.ssh innocent").output();
        let check = |line: &str| {
            scene.write("p.toml", format!("version = 1\ntimeout = '1h'\n{line}"));
            scene.run(&["policy", "check", "p.toml"])
        };
        let said = check(
            "allow-host = ['*.example.com:443']\nenv = ['KEYBOARD=us']\nro = '~/.config'\nhide = '~/.config/g*'",
        );
        assert!(said.output().contains("\n  reach *.example.com:443\n"));
        for (line, danger) in [
            ("rw = '~/'", "your home directory"),
            ("workspace = '..'", "your home directory"),
            ("ro = 'innocent'", "credentials in"),
            ("ro = '~/.config'", ".config/gcloud"),
            ("rw = '../docker.sock'", "engine's socket"),
            ("rw = '~/.bashrc'", "which the host runs"),
            ("allow-host = '*.com'", "anyone can get a name"),
            ("allow-host = '*.co.uk:443'", "anyone can get a name"),
            ("allow-host = '10.0.0.0/8'", "private"),
            ("allow-host = '169.254.0.0/16'", "metadata"),
            ("allow-host = '0.0.0.0/0'", "much of the internet"),
            ("network = 'open'", "open network"),
            ("env = 'GITHUB_TOKEN=hunter2'", "plain variable"),
            ("writable-git = true", "plant hooks"),
        ] {
            let outcome = check(line);
            let dangers = outcome.stdout.split_once("Dangerous:").unwrap_or_default().1;
            assert!(outcome.status == Some(1) && dangers.contains(danger), "{line}: {outcome:#?}");
            assert!(!outcome.stdout.contains("hunter2"));
        }
    });
}

seccomp_test!(a_toolchain_is_lent_without_its_credentials, |scene| {
    scene.host_shell(
        r#"cd; mkdir -p .cargo/bin .cargo/registry .nvm/versions/node/v1/etc tools
        printf '#!/bin/sh\necho lent\n' >.cargo/bin/lent-tool; chmod +x .cargo/bin/lent-tool; cp .cargo/bin/lent-tool tools/odd-tool
        echo clean >.cargo/registry/cache; echo 'token = "t"' | tee .cargo/credentials.toml .cargo/config.toml .npmrc .nvm/versions/node/v1/etc/npmrc"#,
    ).output();
    let script =
        "lent-tool; cd; echo poison >.cargo/registry/cache; touch .cargo/lock; find . -type f | sort";
    let shown = scene.run(&["do", "--with", "rust,node", "sh", "-ec", script]).output();
    assert_eq!(shown, "lent\n./.cargo/bin/lent-tool\n./.cargo/lock\n./.cargo/registry/cache");
    assert_eq!(scene.read("../home/.cargo/registry/cache"), "clean\n");

    let with_path =
        |command: &str| scene.host_shell(&format!("PATH=$PATH:~/.cargo/bin:~/tools; cloison do {command}"));
    with_path("lent-tool").assert_refused(127, "add --with rust");
    with_path("odd-tool")
        .assert_refused(127, &format!("add --ro {}/home/tools/odd-tool", scene.outside.display()));
    assert_eq!(with_path("--ro ~/tools/odd-tool odd-tool").output(), "lent");
});
