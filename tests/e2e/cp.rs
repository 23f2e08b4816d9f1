//! `cloison cp`

use crate::harness::*;

/// Runs a host script beside a sandbox called `box`. `inside SCRIPT` runs in the sandbox, and `tree DIR` describes files.
fn beside_box(scene: &Scene, flags: &str, script: &str) -> String {
    let tree = r#"tree() { (cd "$1" && find . -mindepth 1 -printf '%P %y %m %n %l %T@\n' | sort); }"#;
    scene.write("tree.sh", tree);
    let start = format!(
        r#"{tree}
        inside() {{ cloison exec box -- sh -ec ". ./tree.sh; $1"; }}
        umask 022; cloison do -d --name box {flags} >/dev/null; trap 'cloison delete --force box' EXIT"#
    );
    scene.host_shell(&format!("{start}\n{script}")).output()
}

seccomp_test!(a_tree_goes_in_and_comes_out_unchanged, |scene| {
    let output = beside_box(
        scene,
        "",
        r#"long=$(printf 'n%.0s' $(seq 200))
        mkdir -p ../a/$long/$long ../a/empty ../a/closed; cd ../a
        head -c 300000 /dev/urandom >big; ln big $long/same; ln -s /$long/$long link; mkfifo fifo; : >"$(printf 'a\nb\377')"
        echo x >closed/file; chmod 750 big; chmod 555 closed; chmod 1777 empty; touch -d @1000000000.5 big closed
        cloison cp . box:/tmp/a; cloison cp box:/tmp/a ../b
        tree . >../before; inside 'tree /tmp/a' | cmp - ../before; tree ../b | cmp - ../before; cmp big ../b/big
        mkdir ../c; cloison cp box:/tmp/a/. - | tar -xp -C ../c; tree ../c | cmp - ../before
        for format in gnu posix; do
            inside "mkdir /tmp/$format"; tar -cz --format=$format . | cloison cp - box:/tmp/$format
            cloison cp box:/tmp/$format ../$format; diff -r --no-dereference -x fifo . ../$format
        done
        tree ../posix | cmp - ../before; chmod -R u+w ..; grep -ac . ../before"#,
    );
    assert_eq!(output, "11");
});

seccomp_test!(paths_mean_what_they_do_to_docker, |scene| {
    // Each case is a source, a destination, and what `to` holds afterwards or why the copy fails.
    let cases = [
        ("file", "new", "dir new=f old=o"),
        ("file", "old", "dir old=f"),
        ("file", "dir", "dir dir/file=f old=o"),
        ("file", "new/", "the directory"),
        ("file", "no/new", "no such file"),
        ("tree", "new", "dir new new/leaf=l old=o"),
        ("tree", "new/", "dir new new/leaf=l old=o"),
        ("tree/", "dir", "dir dir/tree dir/tree/leaf=l old=o"),
        ("tree/.", "dir", "dir dir/leaf=l old=o"),
        ("tree", "old", "cannot replace the file"),
        ("link", "new", "dir new>tree old=o"),
        ("link/", "dir", "dir dir/link dir/link/leaf=l old=o"),
        ("link -L", "dir", "dir dir/link dir/link/leaf=l old=o"),
        ("none", "dir", "no such file"),
    ];
    let mut script = String::from(
        r#"mkdir -p from/tree; echo f >from/file; echo l >from/tree/leaf; ln -s tree from/link
        try() {
            rm -rf to; mkdir -p to/dir; echo o >to/old
            cloison cp "$@" 2>&1 || return 0
            for it in $(find to -mindepth 1 -printf '%P\n' | sort); do
                if [ -L to/$it ]; then echo "$it>$(readlink to/$it)"; elif [ -f to/$it ]; then echo $it=$(cat to/$it); else echo $it; fi
            done | xargs
        }
        "#,
    );
    for (from, to, _) in cases {
        script += &format!("try from/{from} box:to/{to}; try box:from/{from} to/{to}\n");
    }
    let output = beside_box(scene, "", &script);
    assert_eq!(output.lines().count(), 2 * cases.len(), "{output}");
    for (line, case) in output.lines().zip(cases.iter().flat_map(|case| [case, case])) {
        assert!(line == case.2 || line.starts_with("cloison: ") && line.contains(case.2), "{case:?}: {line}");
    }
});

seccomp_test!(owners_and_attributes_are_kept_inside_and_privileges_stay_there, |scene| {
    scene.write(
        "make.py",
        r#"import io, sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as tar:
    for name, kind, mode in [("d", tarfile.DIRTYPE, 0o2770), ("d/f", tarfile.REGTYPE, 0o6711), ("d/null", tarfile.CHRTYPE, 0o666)]:
        it = tarfile.TarInfo(name)
        it.type, it.mode, it.uid, it.gid, it.devmajor, it.devminor = kind, mode, 70000, 42, 1, 3
        if kind == tarfile.REGTYPE:
            it.pax_headers = {"SCHILY.xattr.user.a": "1\n2", "SCHILY.xattr.security.capability": "\1\0\0\2\n" + "\0" * 15}
        tar.addfile(it, io.BytesIO())"#,
    );
    let output = beside_box(
        scene,
        "--user 7:8",
        r#"inside 'mkdir /tmp/own'; python3 make.py | cloison cp -a - box:/tmp; python3 make.py | cloison cp - box:/tmp/own
        inside 'stat -c "%a %u:%g" /tmp/d /tmp/own/d /tmp/own/d/f'
        cloison cp box:/tmp/d - | python3 -c 'import sys, tarfile
for it in tarfile.open(fileobj=sys.stdin.buffer, mode="r|"):
    print(it.name, oct(it.mode), it.uid, it.devminor, [value[:5] for key, value in it.pax_headers.items() if "xattr" in key])'
        cloison cp box:/tmp/d out 2>&1; find out -user $(id -u) -printf '%p %m\n'
        python3 -c 'import os; print([it for it in os.listxattr("out/f") if it.startswith("security.cap")])'"#,
    );
    let expected = r"2770 70000:42
2770 7:8
6711 7:8
d 0o2770 70000 0 []
d/f 0o6711 70000 0 ['\x01\x00\x00\x02\n', '1\n2']
d/null 0o666 70000 3 []
cloison: out/null is a device, and was left out
out 770
out/f 711
[]";
    assert_eq!(output, expected);
});

seccomp_test!(the_sandboxs_rules_hold_and_failures_name_their_file, |scene| {
    scene.write("secret", "s");
    scene.write("fixed", "f");
    let output = beside_box(
        scene,
        "--hide secret --protect fixed --audit ../log",
        r#"fails() { if cloison cp "$@" 2>&1; then echo copied; fi; }
        echo new >../new; cloison cp ../new box:added; cloison cp box:. ../all; ls ../all | xargs
        fails box:secret ../out; fails ../new box:fixed; cat fixed; echo
        inside 'ln -s /tmp/../../.. /tmp/up'; cloison cp ../new box:/tmp/up/tmp/; inside 'cat /tmp/new'
        cloison cp box:/tmp/up ../up; fails box:/tmp/new ../up
        fails box:/proc/self/status ../out
        head -c 2000 /dev/urandom | fails - box:/tmp
        tar -c tree.sh | head -c 530 | fails - box:/tmp
        tar -cP ../new | fails - box:/tmp
        inside 'cd /tmp; python3 -c "import os
for _ in range(3000): os.mkdir(\"d\"); os.chdir(\"d\")"'; cloison cp box:/tmp/d - 2>&1 >/dev/null | tail -c 23
        fails ../new ../other; fails none:/a .
        grep -c '"act":"create".*/added"' ../log; grep -q '/fixed","verdict":"denied"' ../log"#,
    );
    let expected = [
        "added fixed tree.sh",
        "secret: no such file",
        "./fixed: ",
        "f",
        "new",
        "../up is a symbolic link",
        "/proc/self/status: ",
        "not a tar archive",
        "the archive ends too soon",
        "has \"..\"",
        "/d: file name too long",
        "one path must be in a sandbox",
        "does not exist: none",
        "1",
    ];
    assert_eq!(output.lines().count(), expected.len(), "{output}");
    assert!(output.lines().zip(expected).all(|(line, part)| line.contains(part)), "{output}");
});
