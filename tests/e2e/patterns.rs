//! A pattern takes effect however its path is spelled, or else is refused.

use crate::harness::*;

/// Prints which of the files it can read.
const READ: &str = r#"sh -c 'for file; do cat "$file" >/dev/null 2>&1 && echo "$file"; done; :' sh"#;

seccomp_test!(a_path_holds_however_it_is_spelled, |scene| {
    let script = format!(
        r#"top=$(dirname $PWD); mkdir -p 'app[v2]*/real' 'app[v2]*/[id]' "$top/ho[m]e?/data"; ln -s 'app[v2]*' link
        export HOME="$top/ho[m]e?"; touch ~/data/one ~/data/two ~/data/three ~/data/kept
        cd 'app[v2]*'; ln -s real short; touch plain by-link wild.key real/a.key '[id]/page' free
        cloison do --ro ~/data:/data --hide "$PWD/plain" --hide $top/workspace/link/by-link --hide "$top/workspace/link/*.key" \
            --hide 'short/*.key' --hide '[id]/page' --hide ~/data/one --hide /data/two --hide '~/data/[tk]*' --hide '!~/data/kept' \
            --hide '!/data/tw[!o]' {READ} plain by-link wild.key real/a.key '[id]/page' free /data/one /data/two /data/three /data/kept
        cloison do --protect $top/workspace/link/free sh -c '! echo >free'
        cloison do --review --name r --scope "$top/workspace/link/real" touch real/in out
        cloison diff r --stat | grep outside"#
    );
    assert_eq!(
        scene.host_shell(&script).output(),
        "free\n/data/kept\nadded    out | +0 -0  [outside the scope]"
    );
});

#[test]
fn a_pattern_that_cannot_take_effect_is_refused() {
    Scene::for_each_caller("seccomp", |scene| {
        scene.host_shell("mkdir a lib ../other; touch file").output();
        let other = format!("{}/other/x", scene.outside.display());
        for (patterns, cause) in [
            (&["/etc/x"][..], "write ./etc/x"),
            (&["/etc"], "it is outside"),
            (&[&other], "it is outside"),
            (&["../other/x"], "it is outside"),
            (&["$HOME/x"], "variables are not expanded"),
            (&["~root/x"], "only ~/"),
            (&["*.{pem,key}"], "braces"),
            (&["a\nb"], "line break"),
            (&["!a"], "no earlier pattern"),
            (&["a", "!a/b"], "covers all below it"),
            (&["./file/"], "names a file"),
        ] {
            for key in ["hide", "protect", "scope"] {
                let flags: Vec<_> = patterns.iter().map(|pattern| format!("--{key}={pattern}")).collect();
                let flags: Vec<_> = flags.iter().map(String::as_str).collect();
                scene
                    .run(&[&["do", "--review", "--name", "r"], &flags[..], &["true"]].concat())
                    .assert_refused(125, cause);
            }
            scene.write("p.toml", format!("version = 1\nworkspace = '.'\nhide = {patterns:?}"));
            scene.run(&["do", "--policy", "p.toml", "true"]).assert_refused(125, cause);
            scene.run(&["policy", "check", "p.toml"]).assert_refused(125, cause);
        }
        let fine = "cloison do --hide /lib --hide ./etc/x --hide /later --hide 'a/*' --hide '!a/b' --hide '{{name}}' --hide '~$*' true";
        assert_eq!(scene.host_shell(&format!("{fine} 2>&1")).output(), "");
        assert!(scene.host_shell("cloison do --hide '~/.ssh' true 2>&1").output().contains("is not needed"));
        scene
            .host_shell("cloison do --review --name r true; cloison diff r --scope /etc/x")
            .assert_refused(125, "outside");
    });
}

seccomp_test!(a_link_that_the_host_makes_later_is_held_to_the_rules, |scene| {
    scene.host_shell("echo free >a; ln a b; echo secret >.env; echo old >fixed").output();
    let mut guest = Running::start(&mut scene.cloison(&["do", "--hide", ".env", "--protect", "fixed", "sh"]));
    assert_eq!(guest.ask("cat a"), "free");
    scene.host_shell("ln .env twin; ln fixed loose").output();
    assert_eq!(
        guest.ask("ln a c; cat c twin 2>/dev/null; tee loose </dev/null 2>/dev/null || echo refused"),
        "free refused"
    );
});

seccomp_test!(a_bind_mount_gives_no_way_round, |scene| {
    scene
        .host_shell("mkdir -p real/deep 'se cond' third ../outer; touch real/key real/deep/key real/free")
        .output();
    let (binary, platform) = (scene.binary.display(), scene.platform);
    scene.write("script", format!(
        "mount --bind real 'se cond'; mount --bind real/deep third; mount --bind . ../outer
        {binary} --platform {platform} do --ro ../outer:/outer --hide 'se cond/key' --hide real/deep {READ} real/key third/key \
            'se cond/deep/key' /outer/real/deep/key 'se cond/free' /outer/real/free"
    ));
    assert_eq!(scene.host_shell("unshare -Urm sh -e script").output(), "se cond/free\n/outer/real/free");
});

root_test!(another_case_gives_no_way_round, ignore = "needs root and fusepy", |scene| {
    scene.write(
        "folding.py",
        "import os, sys, fusepy
class Folding(fusepy.Operations):
    def getattr(self, path, fh=None):
        status = os.lstat(sys.argv[1] + path.lower())
        return {key: getattr(status, key) for key in ('st_mode', 'st_nlink', 'st_size')}
    def readdir(self, path, fh): return os.listdir(sys.argv[1] + path.lower())
fusepy.FUSE(Folding(), 'mount', foreground=True, nothreads=True, allow_other=True)",
    );
    let (binary, platform) = (scene.binary.display(), scene.platform);
    scene.write(
        "script",
        format!(
        "mkdir backing mount; touch backing/.env backing/a.key backing/free
        /usr/bin/python3 folding.py $PWD/backing & trap 'umount -l mount; wait' EXIT
        until mountpoint -q mount; do kill -0 $!; sleep 0.02; done
        {binary} --platform {platform} do --workspace mount --hide .env --hide '*.key' {READ} .ENV A.KEY FREE"
    ),
    );
    assert_eq!(scene.host_shell("unshare -m sh -e script").output(), "FREE");
});

seccomp_test!(a_containers_pattern_follows_links_and_enters_volumes, |scene| {
    let mut config = crate::bundles::bundle(scene, "ls /data /real");
    config["annotations"] = serde_json::json!({"dev.cloison.policy": "agent"});
    scene.write("config.json", config.to_string());
    scene
        .host_shell(
            "mkdir ../policies root/real; ln -s /real root/link; touch data/wild data/free root/real/key",
        )
        .output();
    scene.write("../policies/agent.toml", "version = 1\nhide = ['/d*/wild', '/link/k*']");
    assert_eq!(scene.run(&["--policy-dir", "../policies", "run", "one"]).output(), "/data:\nfree\n\n/real:");
});
