//! Dockerfiles of the kinds that benchmark tasks use. Docker builds each twice, and cloison once as an ordinary user. The trees
//! and the configurations must be equal, and each runtime must run cloison's image.

use crate::machine::Machine;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

pub const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images");

pub static DEBIAN: LazyLock<String> = LazyLock::new(|| {
    let made = Command::new(format!("{FILES}/dockerfiles/make-debian")).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    String::from_utf8(made.stdout).unwrap().trim().into()
});

/// Each script starts with this. `ours` is cloison, run by an ordinary user.
pub const PROLOGUE: &str =
    "mkdir -p $HOME/shared; cd $HOME/shared; . $files/sources/functions.sh; export XDG_RUNTIME_DIR=$PWD/home";

const PREPARE: &str = r#"debian_base
docker save base >base.tar; quietly ours image tag docker-archive:base.tar base; rm base.tar
cp -r $files/dockerfiles/$name context; cd context
[ ! -d site ] || tar -C site --owner=7 --group=8 -czf site.tar.gz index.html"#;

const COMPARE: &str = r#"ours image save ours | quietly docker load
for image in ours first second; do docker export $(docker create $image) >$image.tar; done
python3 $files/dockerfiles/compare.py ours.tar first.tar second.tar
settings() {
    docker image inspect $1 | python3 -c 'import json, sys
image = json.load(sys.stdin)[0]
config = {key: sorted(value) if key == "Env" else value for key, value in image["Config"].items() if value}
print(json.dumps([image["Author"], config | {"Image": "", "ArgsEscaped": ""}], indent=1, sort_keys=True))'
}
diff <(settings ours) <(settings first)"#;

/// `unstable` are the ends of the names of files that may differ between any two builds, as logs do.
fn check(name: &str, output: &str, unstable: &[&str]) {
    // Several engines and builds at once would not finish within a script's time limit on a small host.
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, debian) = (TURN.lock(), &*DEBIAN);
    let machine = Machine::start("docker", "runc");
    let shell = |script: &str| {
        machine.shell(&format!("name={name} files={FILES} debian={debian}\n{PROLOGUE}\n{script}"))
    };
    for script in [
        PREPARE,
        "quietly docker build --network host -t first context",
        "quietly ours build --allow-host 127.0.0.1:8080 -t ours context",
        "quietly docker build --network host --no-cache -t second context",
    ] {
        let printed = shell(script);
        assert!(printed.is_empty(), "{script}\n{printed}");
    }
    let differences = shell(COMPARE);
    println!("{differences}");
    let is_expected = |line: &&str| match line.strip_prefix("unstable ") {
        Some(path) => unstable.iter().chain(&UNSTABLE).any(|end| path.ends_with(end)),
        // It has a byte of an address that apt never cleared, so two of Docker's builds often agree by chance.
        None => *line == "differs var/cache/apt/srcpkgcache.bin: contents",
    };
    assert_eq!(differences.lines().filter(|line| !is_expected(line)).collect::<Vec<_>>(), [""; 0]);
    for run in ["docker run --rm first", "docker run --rm ours", "ours do --image ours --no-workspace"] {
        assert_eq!(shell(run), output, "{run}");
    }
}

/// They hold times, inode numbers or addresses.
const UNSTABLE: [&str; 6] = [
    "log/dpkg.log",
    "log/apt/history.log",
    "log/apt/term.log",
    "log/alternatives.log",
    "ldconfig/aux-cache",
    "pkgcache.bin",
];

#[test]
fn packages_and_a_user() {
    check("apt", "agent root sort-a-file /bin/ping cap_net_raw=ep", &[]);
}

#[test]
fn a_python_project_in_a_venv() {
    // A .pyc file holds the time of its source, and RECORD lists their hashes.
    check("pip", "/opt/venv ['public.txt']", &[".pyc", "/RECORD"]);
}

#[test]
fn a_program_that_is_compiled_in_another_stage() {
    check("compile", "hello, world", &[]);
}

#[test]
fn a_checkout_with_deletions_links_and_new_modes() {
    check("git", "first one", &[".git/index"]);
}

#[test]
fn a_service_with_an_entrypoint() {
    check("service", "served", &[]);
}
