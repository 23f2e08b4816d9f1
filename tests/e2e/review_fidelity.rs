//! Under `--review` a guest sees what it would on Linux, and `apply` gives the workspace what a plain run would.

use crate::harness::*;
use crate::review::{changes, review};
use serde_json::{Value, json};

/// Each way to hold a file, and then each way to change it, by this process or another.
pub const READERS: &str = r#"
import mmap, os, sqlite3, subprocess
def held(name):
    fd = os.open(name, os.O_RDONLY)
    return fd, [mmap.mmap(fd, 0, flags, mmap.PROT_READ) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)]
for name, command in dict(a="printf new 1<>a", b="echo more >>b", c="chmod 600 c; printf new 1<>c; rm c",
        d="mv d e; printf new 1<>e", f="ln f g; printf new 1<>g", h="printf new 1<>twin").items():
    fd, maps = held(name)
    before = os.fstat(fd).st_ino, os.read(fd, 1), [map[:] for map in maps]
    subprocess.run(command, shell=True, check=True)
    now = os.fstat(fd)
    print(name, now.st_ino == before[0], now.st_size, oct(now.st_mode), os.read(fd, 99), [map[:] for map in maps])
fd, maps = held("i")
os.pwrite(os.open("i", os.O_WRONLY), b"new", 0)
print([map[:] for map in maps])
fd, _ = held("j")
os.truncate("j", 2)
print(os.read(fd, 99))
reader = sqlite3.connect("file:db?mode=ro", uri=True)
reader.execute("pragma mmap_size = 1000000")
for _ in range(2):
    print(reader.execute("select count(*) from t").fetchall())
    subprocess.run(["python3", "-c", "import sqlite3; sqlite3.connect('db').executescript('insert into t values (1)')"])
"#;
pub const READ_FILES: &str = r#"echo old text | tee a b c d f h i j; ln h twin
    python3 -c "import sqlite3; sqlite3.connect('db').executescript('create table t (x)')""#;

test!(descriptors_and_mappings_see_later_writes, |scene| {
    scene.write("readers.py", READERS);
    scene.host_shell(&format!("umask 22; {READ_FILES}; cp -a . ../direct")).output();
    let linux = scene.host_shell("cd ../direct; python3 readers.py").output();
    assert_eq!(review(scene, &[], "python3 readers.py"), linux);
    assert_eq!(scene.host_shell("cat a b c d f h i j | uniq").output(), "old text");
});

seccomp_test!(watchers_hear_what_they_would_on_linux, |scene| {
    scene.write(
        "watch.py",
        r#"
import ctypes, os, struct
libc = ctypes.CDLL(None); fd = libc.inotify_init()
for path in b".", b"d", b"d/log": libc.inotify_add_watch(fd, path, 0x3c2)
os.write(os.open("d/log", os.O_WRONLY), b"x")
os.unlink("d/gone"); os.rename("d/old", "d/new"); os.unlink("top"); os.rmdir("empty"); os.mkdir("last")
seen = b""
while b"last" not in seen: seen += os.read(fd, 4096)
while seen:
    watch, mask, _, size = struct.unpack_from("iIII", seen)
    print(watch, hex(mask), seen[16:16 + size].rstrip(b"\0")); seen = seen[16 + size:]"#,
    );
    scene.host_shell("mkdir d empty; touch top d/log d/gone d/old; cp -a . ../direct").output();
    assert_eq!(
        review(scene, &[], "python3 watch.py"),
        scene.host_shell("cd ../direct; python3 watch.py").output()
    );
});

seccomp_test!(a_second_layer_is_watched_too, |scene| {
    let identity = crate::path_rules::IDENTITY;
    scene.host_shell(&format!("{identity}git init -q; git commit -qm one --allow-empty; mkdir app")).output();
    scene.write("app/watch.py", "import ctypes, os
libc = ctypes.CDLL(None); fd = libc.inotify_init1(os.O_NONBLOCK); libc.inotify_add_watch(fd, b'../.git/refs/heads', 0x100)
os.system('git branch new'); print(os.read(fd, 4096)[16:].split(bytes(1))[0].decode())");
    assert_eq!(review(scene, &["--workspace", "app"], "python3 watch.py"), "new.lock");
});

seccomp_test!(the_hosts_changes_show_during_the_run, |scene| {
    scene.host_shell("mkdir d; echo old | tee d/edited d/gone d/mine").output();
    let mut guest = Running::start(&mut scene.cloison(&["do", "--review", "--name", "r", "sh"]));
    assert_eq!(guest.ask("ls d; echo guest >d/mine; ls d"), "edited gone mine edited gone mine");
    scene.host_shell("rm d/gone; echo longer | tee d/edited d/new").output();
    assert_eq!(guest.ask("ls d; cat d/*"), "edited mine new longer guest longer");
    // It had not read the old one, so this overwrites nothing unseen.
    assert_eq!(guest.ask("echo more >>d/new"), "");
    let lock = "flock -n d/edited echo free || echo held";
    assert_eq!(guest.ask("exec 7<d/edited; flock 7"), "");
    assert_eq!(scene.host_shell(lock).output(), "held");
    guest.finish().output();
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.host_shell("cat d/*").output(), "longer\nguest\nlonger\nmore");
});

seccomp_test!(a_removed_directory_stays_for_what_the_host_has_in_it, |scene| {
    scene.host_shell("mkdir -p a/b c d; touch a/b/old c/old d/old; mkfifo c/fifo").output();
    review(scene, &[], "rm -r a c d");
    scene.write("a/b/new", "");
    assert!(scene.run(&["diff", "r"]).stderr.contains("c/fifo is left out"));
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.host_shell("find . | sort | xargs").output(), ". ./a ./a/b ./a/b/new ./c ./c/fifo");
});

seccomp_test!(a_large_directory_lists_each_name_once, |scene| {
    // More than one reply takes.
    scene.host_shell("mkdir d; cd d; seq 8300 | xargs touch").output();
    let script = "cd d; rm 1 2; echo new | tee 2 3 new >/dev/null; mv 4 moved";
    review(scene, &[], script);
    let listed = review(scene, &[], "ls d | cksum");
    assert_eq!(listed, scene.host_shell(&format!("{script}; ls | cksum")).output());
});

seccomp_test!(a_file_that_was_only_opened_follows_the_host, |scene| {
    scene.write("f", "old");
    review(scene, &[], ": >>f");
    scene.write("f", "the host's");
    assert_eq!(review(scene, &[], "cat f; echo , and mine >>f"), "the host's");
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.read("f"), "the host's, and mine\n");
});

seccomp_test!(links_attributes_modes_times_and_holes_arrive, |scene| {
    let set = |path: &str, name: &str| {
        format!("python3 -c \"import os; os.setxattr('{path}', 'user.{name}', b'1')\"")
    };
    let files = format!(
        "umask 22; mkdir closed d gone; echo old | tee one kept tagged touched parted; ln one d/two; ln parted d/parted; {}; {}",
        set("one", "old"),
        set("tagged", "old")
    );
    let edits = format!(
        "umask 22; echo new >>one; ln kept d/kept; echo n >new; ln new d/new; rm parted; echo p >parted; chmod 700 closed; rmdir gone
        mkdir -m 750 empty; truncate -s 64M holes; echo end >>holes; ln -s one link; {}; {}; {}
        python3 -c \"import os; os.removexattr('tagged', 'user.old')\"; touch -hd @1000000000.5 touched new link empty",
        set("tagged", "new"), set("new", "new"), set("d", "new")
    );
    let state = r#"find . -mindepth 1 -printf '%p %y %m\n' -type f ! -name parted -printf '%p %n %s\n' | sort; stat -c %y touched new link empty
        python3 -c "import os; print([os.listxattr(it) for it in 'one d/two tagged new d'.split()])"
        test $(stat -c %b holes) -lt 1000; cat d/two d/parted"#;
    let linux = scene
        .host_shell(&format!(
            "({files}) >/dev/null; mkdir ../direct; cd ../direct; {{ {files}; }} >/dev/null; {edits}; {state}"
        ))
        .output();
    assert_eq!(review(scene, &[], &format!("{edits}; {state}")), linux);
    let stat = scene.run(&["diff", "--stat", "r"]).output();
    for line in [
        "closed/ | mode 755 becomes 700",
        "empty/ | new empty",
        "gone/ | empty directory removed",
        "tagged | ext",
    ] {
        assert!(stat.contains(line), "{stat}");
    }
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.host_shell(state).output(), linux);
});

seccomp_test!(make_builds_what_is_stale_and_nothing_else, ignore = "needs make", |scene| {
    // The clock of files is coarse, and `tick` waits for its next step.
    let tick = "tick() { t=$(mktemp); u=$(mktemp); until [ $u -nt $t ]; do touch $u; done; rm $t $u; }";
    for (case, guest, host, is_stale) in [
        ("built", "echo 2 >a; tick; make -s", "", false),
        ("edited after the build", "echo 2 >a; tick; make -s; tick; echo 3 >b", "", true),
        ("only touched", "touch a", "", true),
        ("touched and built", "touch a; tick; make -s", "", false),
        ("only read", "cat a b out", "", false),
        ("the host built later", "echo 2 >a", "make -sB", true),
        ("the host built after a touch", "touch a", "make -sB", true),
        ("the host edited later", "make -sB", "echo 2 >b", true),
        ("both edited", "echo 2 >a; tick; make -s", "echo 2 >b", true),
        ("the host read the output and edited", "make -sB", "echo out >.gitignore; cat out; echo 2 >b", true),
    ] {
        let prepare = "rm -f * .gitignore; printf 'out: a b\\n\\tcat a b >out\\n' >Makefile; echo 1 | tee a b; tick; make -s; tick";
        scene.host_shell(&format!("{tick}; {prepare}")).output();
        review(scene, &[], &format!("{tick}; {guest}"));
        let applied =
            scene.host_shell(&format!("{tick}; tick; {host}\ntick; cloison diff r; cloison apply r"));
        let is_guess = applied.stderr.contains("run `make -B` once");
        assert!(
            if host.is_empty() {
                !is_guess
            } else {
                is_guess || guest == "make -sB" && !host.contains("cat")
            },
            "{case}"
        );
        applied.output();
        assert_eq!(scene.host_shell("make -q").status, Some(is_stale.into()), "{case}");
    }
});

seccomp_test!(what_tools_run_is_flagged, |scene| {
    let flagged = "tests/conftest.py Cargo.toml makefile GNUmakefile rules.mk justfile CMakeLists.txt meson.build tox.ini \
        noxfile.py jest.config.ts vite.config.mjs .eslintrc.cjs go.mod build.gradle.kts pom.xml Rakefile Gemfile mix.exs \
        a.csproj BUILD.bazel flake.nix composer.json rust-toolchain.toml sitecustomize.py mise.toml";
    let plain = "notes.txt src/main.rs src/config.js tests/test_a.py src/build/a.c README.md";
    review(scene, &[], &format!("mkdir -p tests src/build; touch {flagged} {plain}"));
    for change in changes(scene) {
        let is_plain = plain.split(' ').any(|path| change["path"] == path);
        assert_eq!(change["flags"] == json!([]), is_plain, "{change}");
    }
});

seccomp_test!(reviews_are_listed, |scene| {
    let list = || serde_json::from_str::<Value>(&scene.run(&["reviews", "--json"]).output()).unwrap();
    assert_eq!(list(), json!({"version": 1, "reviews": []}));
    review(scene, &[], "touch a b");
    let mut guest = Running::start(&mut scene.cloison(&["do", "--review", "--name", "busy", "sh"]));
    assert_eq!(guest.ask("echo ready"), "ready");
    scene
        .host_shell("cd ~/.local/state/cloison/reviews; mkdir damaged; echo { >damaged/review.json")
        .output();
    let row = |it: &Value| {
        json!([it["name"], it["changes"], it["in_use"], it["workspace"] == json!(scene.workspace)])
    };
    let rows: Vec<_> = list()["reviews"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(
        json!(rows),
        json!([["busy", 0, true, true], ["damaged", null, null, false], ["r", 2, false, true]])
    );
    let table = scene.run(&["reviews"]).output();
    assert!(table.lines().last().unwrap().split_whitespace().take(3).eq(["r", "waiting", "2"]), "{table}");
});

#[test]
#[ignore = "needs strace"]
fn a_copy_is_on_disk_before_the_layer_has_it() {
    Scene::for_each_caller("seccomp", |scene| {
        let trace = format!(
            "echo old | tee a b >/dev/null; strace -fqqy -z -e trace=fsync,renameat2 -o ../trace '{}' --root ../state \
            do --review --name r sh -c 'echo 1 >>a; echo 2 >>a; echo new >new; mv b c'; cat ../trace",
            scene.binary.display()
        );
        let step = |line: &str| match line {
            // The guest's own call shows too, and the supervisor's.
            _ if line.contains("AT_FDCWD") => None,
            _ if line.contains("renameat2(") => line.split('"').nth(3).map(str::to_owned),
            _ if line.contains("/.cloison-copy-") => Some("copy".into()),
            _ => line.contains("/upper>").then(|| "directory".into()),
        };
        let steps: Vec<_> = scene.host_shell(&trace).output().lines().filter_map(step).collect();
        assert_eq!(steps, ["copy", "a", "copy", "b", "directory", "c"]);
    });
}

seccomp_test!(a_removed_name_lowers_the_count_of_links, |scene| {
    let script = "exec 3<a 4<single; rm b single; stat -c %h a; echo new >x; mv x c; stat -Lc %h a /dev/fd/3 /dev/fd/4";
    let make = "rm -f *; echo old | tee single >a; ln a b; ln a c; ln a d";
    let linux = scene.host_shell(&format!("{make}; {script}; stat -c %h d")).output();
    let review = "cloison do --review --name r";
    let seen =
        scene.host_shell(&format!("{make}; {review} sh -ec '{script}'; {review} stat -c %h d")).output();
    assert_eq!((seen.as_str(), linux.as_str()), ("3\n2\n2\n0\n2", "3\n2\n2\n0\n2"));
});
