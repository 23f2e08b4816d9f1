//! `cloison do --image`

use super::layout::{Entry, Layer, TestImage};
use super::programs;
use crate::conformance;
use crate::harness::*;
use serde_json::{Value, json};
use std::path::Path;

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\napp:x:1000:50::/home/app:/bin/sh\n";
const GROUP: &str = "root:x:0:\nstaff:x:50:\naudio:x:29:app\n";

fn with_users(layer: Layer) -> Layer {
    layer.file("etc/passwd", PASSWD).file("etc/group", GROUP)
}

/// Stores an image under the name `test`.
fn store(scene: &Scene, layers: impl IntoIterator<Item = Layer>, config: Value) -> TestImage {
    let image = TestImage::new(layers).config(config);
    let source = image.write_layout(scene, "../image");
    scene.run(&["image", "pull", &source]).output();
    scene.run(&["image", "tag", &image.id(), "test"]).output();
    image
}

fn run_in(scene: &Scene, flags: &str, command: &[&str]) -> Outcome {
    let start = ["do", "--image", "test"].into_iter().chain(flags.split_whitespace()).chain(["--"]);
    scene.run(&Vec::from_iter(start.chain(command.iter().copied())))
}

#[track_caller]
fn shell(scene: &Scene, flags: &str, script: &str) -> String {
    run_in(scene, flags, &["sh", "-ec", script]).output()
}

/// A layer with the test program as /guest, and the files that it needs in /data.
fn guest_layer(scene: &Scene) -> (Layer, Vec<u8>) {
    let guests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/guests");
    scene.build("guest", "-static -O1 image.c", &[&guests]);
    let guest = std::fs::read(scene.path("guest")).unwrap();
    let second = Entry::file("data/second", [b's'; 20_000]).xattr("security.capability", net_raw(true));
    let layer = Layer::new().file("data/first", [b'a'; 5000]).with(second).file("data/empty", "");
    (layer.program("guest", &guest), guest)
}

/// `CAP_NET_RAW` as a permitted capability of a file.
fn net_raw(is_effective: bool) -> Vec<u8> {
    [0x0200_0000 | u32::from(is_effective), 1 << 13, 0, 0, 0].map(u32::to_le_bytes).concat()
}

test!(the_files_are_the_layers_own, |scene| {
    let lower = Layer::new()
        .with(Entry::file("a/owned", "one").owner(1234, 5678).mode(0o6750))
        .with(Entry::hard_link("a/link", "a/owned").owner(1234, 5678).mode(0o6750))
        .with(Entry::directory("a/private").owner(999, 999).mode(0o700))
        .file("a/gone", "")
        .file("a/opaque/old", "")
        .symlink("a/symlink", "../elsewhere");
    let many =
        (0..700).fold(Layer::new(), |layer, it| layer.file(&format!("many/name-{it}"), it.to_string()));
    let upper = many.whiteout("a/gone").opaque("a/opaque").file("a/opaque/new", "two");
    store(scene, [programs::layer(&["sh", "cat", "find", "sort", "wc"]), lower, upper], json!({}));
    let script = r"cd /a; find * -printf '%p %y %m %U:%G %n %l\n' | sort; cat link opaque/new; echo
        for it in /many/*; do read -r text <$it || [ $it = /many/name-$text ]; done; find /many -type f | wc -l
        for it in a name- name-35a zzz; do [ ! -e /many/$it ]; done";
    let expected =
        "link f 6750 1234:5678 2 \nopaque d 755 0:0 2 \nopaque/new f 644 0:0 1 \nowned f 6750 1234:5678 2 
private d 700 999:999 2 \nsymlink l 777 0:0 1 ../elsewhere\nonetwo\n700";
    assert_eq!(shell(scene, "--no-workspace", script), expected);
});

seccomp_test!(writes_keep_their_owners_and_stay_in_one_sandbox, |scene| {
    let files = Layer::new().file("etc/motd", "old\n").hard_link("etc/same", "etc/motd");
    store(scene, [programs::layer(&["sh", "cat", "chown", "cp", "stat"]), files], json!({}));
    let script = "echo new >>/etc/motd; chown 12:34 /etc/motd; stat -c %u:%g /etc/same; cp /bin/cat /tmp; /tmp/cat /etc/same";
    assert_eq!(shell(scene, "--no-workspace", script), "12:34\nold\nnew");
    assert_eq!(
        shell(scene, "--no-workspace", "stat -c %u:%g /etc/motd; cat /etc/motd; echo /tmp/*"),
        "0:0\nold\n/tmp/*"
    );
});

seccomp_test!(the_configuration_applies_as_under_docker, |scene| {
    let entry = "#!/bin/sh\necho \"$PWD $HOME $A $(id -u):$(id -G) $(umask) ${LANG-none} [$*]\"\n";
    let files = with_users(Layer::new()).program("srv/entry", entry);
    let config = json!({
        "Env": ["PATH=/bin", "A=image"], "User": "app", "WorkingDir": "/srv", "Entrypoint": ["./entry", "e"], "Cmd": ["c"],
    });
    store(scene, [programs::layer(&["sh", "id"]), files], config);
    let workspace = scene.workspace.display();
    for (flags, command, expected) in [
        ("--no-workspace", &[][..], "/srv /home/app image 1000:50 29 0022 none [e c]".to_string()),
        ("", &[], "/srv /home/app image 1000:50 29 0022 none [e c]".into()),
        ("-e A=flag", &["x"], format!("{workspace} /home/app flag 1000:50 29 0022 none [e x]")),
        ("-u 0 -w /new --entrypoint /srv/entry", &[], "/new /root image 0:0 0022 none []".into()),
        ("--no-workspace -u 7", &[], "/srv / image 7:0 0022 none [e c]".into()),
        ("--no-workspace -u app:audio", &[], "/srv /home/app image 1000:29 0022 none [e c]".into()),
        ("--entrypoint=", &["id", "-u"], "1000".into()),
    ] {
        let mut start = scene.cloison(&["do", "--image", "test"]);
        let outcome = run(start.env("LANG", "fr_FR").args(flags.split_whitespace()).args(command));
        assert_eq!(outcome.output(), expected, "{flags}");
    }
    run_in(scene, "-d --name kept", &[]).output();
    assert_eq!(scene.run(&["exec", "kept", "sh", "-c", "echo $PWD"]).output(), workspace.to_string());
    run_in(scene, "--entrypoint=", &[]).assert_refused(125, "there is no command to run");
    run_in(scene, "-u nobody", &[]).assert_refused(125, "there is no user \"nobody\"");
});

seccomp_test!(a_kept_sandbox_has_nothing_of_the_host, |scene| {
    scene.write("private", "");
    store(scene, [with_users(programs::layer(&["sh", "id", "grep"]))], json!({}));
    run_in(scene, "", &[]).assert_refused(125, "there is no command to run");
    run_in(scene, "--no-workspace -d --name t1", &[]).output();
    let exec = |flags: &[&str], script| scene.run(&[&["exec"], flags, &["t1", "sh", "-ec", script]].concat());
    assert_eq!(
        exec(&[], "echo kept >/file; echo /*").output(),
        "/bin /dev /etc /file /lib /lib64 /proc /sys /tmp"
    );
    assert_eq!(exec(&["-u", "app"], "grep . /file; id -G; echo $HOME").output(), "kept\n50 29\n/home/app");
    exec(&["-u", "app"], "[ ! -w /file ]").output();
    exec(&["-u", "none"], "").assert_refused(125, "there is no user \"none\"");
    scene.run(&["delete", "--force", "t1"]).output();
});

test!(a_mapping_ends_where_its_file_does, |scene| {
    store(scene, [guest_layer(scene).0], json!({"WorkingDir": "/data"}));
    run_in(scene, "--no-workspace", &["/guest", "mappings"]).output();
    scene.write("first", [b'a'; 5000]);
    scene.host_shell(": >empty; ./guest mappings").output();
});

test!(the_writable_layer_has_a_limit, |scene| {
    store(scene, [guest_layer(scene).0], json!({"WorkingDir": "/data"}));
    run_in(scene, "--no-workspace --disk 8M", &["/guest", "full"]).output();
});

seccomp_test!(the_writable_layer_is_not_in_memory, |scene| {
    store(scene, [programs::layer(&["sh", "head", "grep", "stat"])], json!({}));
    let script = "head -c 32M /dev/zero >/tmp/big; stat -c %s /tmp/big; grep ^Shmem: /proc/meminfo";
    let output = shell(scene, "--no-workspace", script);
    let [size, _, held, _] = Vec::from_iter(output.split_whitespace())[..] else { panic!("{output}") };
    assert!(size == "33554432" && held.parse::<u32>().unwrap() < 8192, "{output}");
});

seccomp_test!(set_id_bits_and_capabilities_give_privileges, |scene| {
    let (layer, guest) = guest_layer(scene);
    let copy = |name, mode| Entry::file(name, &guest).mode(mode);
    let layer = layer
        .with(copy("set-uid", 0o4755))
        .with(copy("effective", 0o755).xattr("security.capability", net_raw(true)))
        .with(copy("permitted", 0o755).xattr("security.capability", net_raw(false)))
        .with(copy("both", 0o4755).xattr("security.capability", net_raw(true)));
    store(scene, [layer], json!({"WorkingDir": "/data", "User": "1000"}));
    for (program, expected) in [
        ("/guest", "euid=1000 permitted=0 effective=0 secure=0"),
        ("/set-uid", "euid=0 permitted=ffffffff effective=ffffffff secure=1"),
        ("/effective", "euid=1000 permitted=2000 effective=2000 secure=1"),
        ("/permitted", "euid=1000 permitted=2000 effective=0 secure=1"),
        ("/both", "euid=0 permitted=2000 effective=2000 secure=1"),
    ] {
        assert_eq!(run_in(scene, "--no-workspace", &[program, "show"]).output(), expected, "{program}");
    }
    run_in(scene, "--no-workspace -u 0", &["/guest", "dropped"]).output();
});

seccomp_test!(rules_review_and_audit_work_with_an_image, |scene| {
    let image = store(scene, [with_users(programs::layer(&["sh", "stat"]))], json!({"User": "app"}));
    scene.write("visible", "");
    scene.write(".env", "KEY=1");
    scene.write(
        "../policy.toml",
        "version = 1\nimage = 'oci:image'\nhide = ['.env']\naudit = 'log'\ndisk = '1G'\n",
    );
    let script = "[ ! -e .env ]; stat -c %U visible; echo made >new";
    let outcome =
        scene.run(&["do", "--policy", "../policy.toml", "--review", "--name", "r", "sh", "-ec", script]);
    assert_eq!(outcome.output(), "app");
    assert!(!scene.path("new").exists());
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.read("new"), "made\n");
    let first: Value = serde_json::from_str(scene.read("../log").lines().next().unwrap()).unwrap();
    assert_eq!(first["image"]["digest"], super::layout::digest(&image.manifest()));
    assert_eq!(first["image"]["id"], image.id());

    for (flags, cause) in [
        ("--hide /srv/keys", "rules do not apply to an image's files"),
        ("--no-workspace --hide *.key", "rules do not apply to an image's files"),
        ("--no-workspace --review", "--review needs a workspace"),
        ("--rootfs /", "cannot be used together"),
    ] {
        run_in(scene, flags, &["sh"]).assert_refused(125, cause);
    }
    scene.run(&["do", "--disk", "1G", "true"]).assert_refused(125, "--disk needs --image");
});

seccomp_test!(no_guest_sees_the_store, |scene| {
    store(scene, [programs::layer(&["sh"])], json!({}));
    let script = "cd ~/.local/share/cloison; [ ! -e images ]; ! mkdir images";
    scene.run(&["do", "--rw", "../home", "sh", "-ec", script]).output();
});

seccomp_test!(the_authority_of_a_secret_joins_the_images_own, |scene| {
    let files = Layer::new()
        .file("usr/share/bundle", "own\n")
        .symlink("etc/ssl/certs/ca-certificates.crt", "/usr/share/bundle");
    store(scene, [programs::layer(&["sh", "head"]), files], json!({}));
    let mut start = scene.cloison(&["do", "--image", "test", "--secret", "KEY@api.test", "sh", "-c"]);
    let outcome =
        run(start.arg("head -n3 /usr/share/bundle; echo ${KEY%-*}").env("KEY", crate::secrets::VALUE));
    assert_eq!(outcome.output(), "own\n\n-----BEGIN CERTIFICATE-----\ncloison-secret");
});

seccomp_test!(the_conformance_tests_of_files_pass_in_the_writable_layer, |scene| {
    conformance::install(scene);
    store(scene, [programs::layer(&["sh"])], json!({}));
    conformance::report(run_in(
        scene,
        "-w /tmp",
        &[
            "sh",
            "-c",
            &format!("{0} files. && {0} memory. -memory.an_area", scene.path("conformance").display()),
        ],
    ));
});
